"""The tables in docs/engines.md say what the engines declare."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import pytest

from promptwire import SamplingParams
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.servers.llama_cpp.server import LLAMA_CPP_SERVER
from promptwire.engine_bridge._engines.http.servers.sglang.server import SGLANG_SERVER
from promptwire.engine_bridge._engines.http.servers.vllm.probe import VLLM_SERVER
from promptwire.engine_bridge._engines.transformers.capabilities import CAPABILITIES as TRANSFORMERS
from promptwire.engine_bridge._engines.vllm.capabilities import CAPABILITIES as VLLM
from promptwire.engine_bridge._protocol import ENGINE_PARAMETERS, Feature

DOCS = Path(__file__).parents[4] / "docs"
ENGINES = {
    "transformers": TRANSFORMERS,
    "vLLM": VLLM,
    "vLLM server": VLLM_SERVER,
    "llama.cpp server": LLAMA_CPP_SERVER,
    "SGLang server": SGLANG_SERVER,
}


def section(heading, page="engines.md"):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", text, re.M | re.S)[1]


def table(heading, page="engines.md"):
    """The section's rows by their first cell, each a dict by column."""
    lines = [line for line in section(heading, page).splitlines() if line.startswith("|")]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0].strip("`"): dict(zip(head, row, strict=True)) for row in rows}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("heading", "field", "names"),
    [
        ("Features", "features", get_args(Feature)),
        ("Sampling parameters", "parameters", ENGINE_PARAMETERS),
    ],
    ids=["features", "parameters"],
)
def test_each_cell_is_what_the_engine_declares(engine, heading, field, names):
    declared = getattr(ENGINES[engine], field)
    cells = {name: row[engine] for name, row in table(heading).items()}
    assert cells == {name: "yes" if name in declared else "no" for name in names}


def test_every_sampling_parameter_is_on_the_page():
    named = set(re.findall(r"`(\w+)`", section("Sampling parameters")))
    assert named == {field.name for field in dataclasses.fields(SamplingParams)} - {"extra_args"}


@pytest.mark.parametrize("engine", ["vLLM", "vLLM server", "llama.cpp server", "SGLang server"])
def test_the_extra_arguments_are_the_declared_ones(engine):
    cell = table("Extra arguments")[engine]["Keys of `extra_args`"]
    assert set(re.findall(r"`(\w+)`", cell)) == ENGINES[engine].extra_args


def test_every_server_option_is_documented():
    assert table("Options", "servers.md").keys() == vars(ServerOptions()).keys()
