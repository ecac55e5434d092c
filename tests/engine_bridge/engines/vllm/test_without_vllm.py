"""The parts of the vLLM engine that need no vLLM."""

import asyncio
import os
import subprocess
import sys

import pytest

from promptwire import Bridge, UnsupportedError
from promptwire.engine_bridge._engines.vllm.errors import error_text
from promptwire.engine_bridge._engines.vllm.gate import Gate


def test_a_missing_vllm_gives_the_install_command(pre, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(UnsupportedError, match=r'pip install "\.\[vllm\]"'):
        Bridge(pre, engine="vllm")


def test_an_error_without_a_message_is_told_by_its_cause():
    error = RuntimeError()
    error.__cause__ = ValueError("the real\nreason")
    assert error_text(error) == "the real reason"
    assert error_text(KeyError()) == "KeyError"


async def test_the_gate_lets_one_kind_in_at_a_time_in_the_order_of_arrival():
    gate, inside, groups = Gate(), [], []

    async def visit(name):
        async with gate.admit(name[0]):
            inside.append(name)
            await asyncio.sleep(0)
            groups.append(list(inside))
            inside.remove(name)

    await asyncio.gather(*map(visit, ["a1", "a2", "b1", "a3"]))
    assert groups == [["a1", "a2"], ["a2"], ["b1"], ["a3"]]


async def test_a_cancelled_wait_at_the_gate_holds_nobody_up():
    gate = Gate()
    async with gate.admit("a"):
        waiting = asyncio.create_task(gate.admit("b").__aenter__())
        await asyncio.sleep(0)
        waiting.cancel()
        async with asyncio.timeout(30), gate.admit("a"):
            assert waiting.cancelled()


def test_a_spawned_process_knows_that_it_is_importing_the_main_module(tmp_path):
    """This reads a private attribute of multiprocessing, which is absent at any other time."""
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing\n"
        "from promptwire.engine_bridge._engines.vllm.core_process import is_being_spawned\n"
        "print(is_being_spawned(), flush=True)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True).split() == ["False", "True"]
