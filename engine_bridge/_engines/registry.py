"""Finds the engine that `engine=` names, and opens it. An engine is imported only when chosen."""

import asyncio
import dataclasses
import importlib.util
import inspect
import logging
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import TypeAlias

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.inputs import EngineError, InputError
from promptwire.inputs._values import check_keys, describe

EngineChoice: TypeAlias = str | Sequence[str] | Engine

_GROUP = "promptwire.engines"
# Each line has the form of an entry point in `_GROUP`, which is how other packages add theirs.
_BUILT_IN = {
    "transformers": f"{__package__}.transformers:open_engine",
    "vllm": f"{__package__}.vllm:open_engine",
}
_SERVERS = f"{__package__}.http:open_engine"

_log = logging.getLogger("promptwire")


def check_engine(engine: object) -> str | tuple[str, ...] | Engine:
    """An engine's name, its servers' URLs, or the engine itself."""
    if isinstance(engine, Engine):
        return engine
    if isinstance(engine, str):
        # A URL may hold a password, so only the server engine words errors about one.
        if ":" in engine or "@" in engine:
            return (engine,)
        if engine != "auto" and engine not in _BUILT_IN:
            check_keys(
                [engine], {"auto", *_BUILT_IN, *entry_points(group=_GROUP).names}, noun="engine"
            )
        return engine
    if isinstance(engine, Sequence) and engine and all(isinstance(url, str) for url in engine):
        return tuple(engine)
    raise InputError(
        'engine must be "auto", "transformers", "vllm", a URL, a list of URLs or an Engine, '
        f"not {describe(engine)}"
    )


async def open_engine(choice: str | tuple[str, ...] | Engine, setup: EngineSetup) -> Engine:
    if isinstance(choice, Engine):
        if hasattr(choice, "use_setup"):
            choice.use_setup(setup)
        return choice
    if isinstance(choice, tuple):
        name, target, setup = "server", _SERVERS, dataclasses.replace(setup, urls=choice)
    else:
        name = await asyncio.to_thread(auto_engine, setup) if choice == "auto" else choice
        target = _BUILT_IN.get(name) or entry_points(group=_GROUP)[name].value
    try:
        # The import takes seconds where it brings in torch.
        opener = await asyncio.to_thread(EntryPoint(name, target, _GROUP).load)
    except (ImportError, AttributeError) as error:
        raise EngineError(f"the {name} engine cannot be loaded from {target}: {error}") from error
    engine = await asyncio.to_thread(opener, setup)
    if inspect.isawaitable(engine):
        engine = await engine
    if not isinstance(engine, Engine):
        raise EngineError(f"{target} returned {describe(engine)}, which is no Engine")
    return engine


def auto_engine(setup: EngineSetup) -> str:
    """The name of the engine that `engine="auto"` chooses. The reason is logged.

    It is `"vllm"` where vLLM is installed, there is a GPU and vLLM runs the model. This blocks.
    """
    reason = _why_not_vllm(setup)
    name = "transformers" if reason else "vllm"
    _log.info("using the %s engine: %s", name, reason or "it runs this model on the GPU")
    return name


def _why_not_vllm(setup: EngineSetup) -> str | None:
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
