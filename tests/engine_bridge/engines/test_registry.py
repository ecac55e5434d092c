"""Engines from other packages, and parameters that an engine has not declared."""

import dataclasses
import sys

import pytest

from promptwire import (
    Bridge,
    Capabilities,
    EngineError,
    InputError,
    SamplingParams,
    UnsupportedError,
)
from promptwire.testing import ScriptedEngine

PACKAGE = """
from promptwire import Capabilities, EngineOutput
from promptwire.inputs import ids_of

class Echo:
    capabilities = Capabilities(name="echo")

    def __init__(self, setup):
        self.times = setup.options.get("times", 1)

    async def generate(self, request):
        yield EngineOutput(token_ids=ids_of(request.inputs) * self.times, finish_reason="length")

    async def aclose(self):
        pass

async def open_echo(setup):
    return Echo(setup)
"""
ENTRY_POINTS = """
[promptwire.engines]
echo = outside_engine:Echo
async-echo = outside_engine:open_echo
missing = no_such_module:open_engine
wrong = builtins:repr
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "outside_engine.py").write_text(PACKAGE)
    info = tmp_path / "outside_engine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: outside-engine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("outside_engine", None)


@pytest.mark.parametrize("name", ["echo", "async-echo"])
def test_an_entry_point_opens_an_engine_with_the_bridges_options(pre, installed, name):
    with Bridge(pre, engine=name, engine_options={"times": 2}) as bridge:
        assert bridge.complete(" again").text == " again again"


def test_a_misspelt_name_suggests_an_installed_engine(pre, installed):
    with pytest.raises(InputError, match="did you mean 'echo'"):
        Bridge(pre, engine="ecko")


@pytest.mark.parametrize(("name", "cause"), [("missing", "no_such_module"), ("wrong", "no Engine")])
def test_a_broken_entry_point_is_named(pre, installed, name, cause):
    with pytest.raises(EngineError, match=cause):
        Bridge(pre, engine=name)


def test_the_default_parameters_are_those_of_the_first_release():
    assert sorted(Capabilities(name="old").parameters) == [
        *("bad_words", "frequency_penalty", "logit_bias", "logprobs", "lora_adapter", "min_p"),
        *("min_tokens", "presence_penalty", "prompt_logprobs", "repetition_penalty", "seed"),
        *("structured_outputs", "temperature", "top_k", "top_p"),
    ]


def test_a_parameter_that_is_added_later_is_refused_until_an_engine_declares_it(pre, monkeypatch):
    monkeypatch.setitem(vars(sys.modules[SamplingParams.__module__].DEFAULT_PARAMS), "top_a", 0)
    params = SamplingParams()
    vars(params)["top_a"] = 0.5
    old = Capabilities(name="old")
    with (
        Bridge(pre, engine=ScriptedEngine(" x", capabilities=old)) as bridge,
        pytest.raises(UnsupportedError, match="the old engine cannot apply top_a"),
    ):
        bridge.complete("a", params)
    new = dataclasses.replace(old, parameters=old.parameters | {"top_a"})
    with Bridge(pre, engine=ScriptedEngine(" x", capabilities=new)) as bridge:
        assert bridge.complete("a", params).text == " x"
