"""Which engine `engine=` means, and opening it. Each is imported only when it is chosen."""

import asyncio
import importlib
import importlib.util
import logging
from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.inputs import InputError
from promptwire.inputs._values import check_keys, describe

EngineChoice: TypeAlias = Literal["auto", "transformers", "vllm"] | str | Sequence[str] | Engine

_NAMES = ("auto", "transformers", "vllm")

_log = logging.getLogger("promptwire")


@runtime_checkable
class _WantsSetup(Protocol):
    """A ready engine that borrows the bridge's tokenizer, as `ScriptedEngine` does."""

    def use_setup(self, setup: EngineSetup) -> None: ...


def check_engine(engine: object) -> str | tuple[str, ...] | Engine:
    """An engine's name, its servers' URLs, or the engine itself."""
    if isinstance(engine, Engine):
        return engine
    if isinstance(engine, str):
        # A URL may hold a password, so anything like one is left to the engine to word.
        if ":" in engine or "@" in engine:
            return (engine,)
        check_keys([engine], _NAMES, noun="engine")
        return engine
    if isinstance(engine, Sequence) and engine and all(isinstance(url, str) for url in engine):
        return tuple(engine)
    raise InputError(
        'engine must be "auto", "transformers", "vllm", a URL, a list of URLs or an Engine, '
        f"not {describe(engine)}"
    )


async def open_engine(choice: str | tuple[str, ...] | Engine, setup: EngineSetup) -> Engine:
    if isinstance(choice, Engine):
        if isinstance(choice, _WantsSetup):
            choice.use_setup(setup)
        return choice
    if choice == "auto":
        reason = await asyncio.to_thread(why_not_vllm, setup)
        choice = "transformers" if reason else "vllm"
        _log.info("using the %s engine: %s", choice, reason or "it runs this model on the GPU")
    package, urls = ("http", [choice]) if isinstance(choice, tuple) else (choice, [])
    # The import takes seconds where it brings in torch.
    module = await asyncio.to_thread(importlib.import_module, f"{__package__}.{package}")
    engine: Engine = await module.open_engine(*urls, setup)
    return engine


def auto_engine(setup: EngineSetup) -> str:
    """The name of the engine that `engine="auto"` chooses."""
    return "transformers" if why_not_vllm(setup) else "vllm"


def why_not_vllm(setup: EngineSetup) -> str | None:
    if setup.loaded_model is not None:
        return "the model is already loaded"
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if setup.device is not None and not setup.device.startswith("cuda"):
        return f"the device is {setup.device}"
    import torch

    if not torch.cuda.is_available():
        return "there is no GPU"
    from promptwire.engine_bridge._engines.vllm import refusal

    return refusal(setup)
