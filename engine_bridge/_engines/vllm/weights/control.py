"""Pauses vLLM to load weights, to sleep and to clear its caches. One call runs at a time."""

import asyncio
from collections.abc import Sequence

import torch
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.vllm.errors import while_alive
from promptwire.engine_bridge._engines.vllm.pinning import PinnedSessions
from promptwire.engine_bridge._engines.vllm.weights.staging import StagedCheckpoint
from promptwire.engine_bridge._engines.vllm.worker import EXTENSION_NAME
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import EngineError

_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer")
_CLEAR_ATTEMPTS = 5


def update_obstacle(llm: AsyncLLM) -> str | None:
    """Why this vLLM cannot load a checkpoint of ours, or `None` if it can."""
    if (extension := llm.vllm_config.parallel_config.worker_extension_cls) != EXTENSION_NAME:
        if extension:
            return "engine_options sets worker_extension_cls, which an update needs for itself"
        return "its workers must be on this machine, without Ray, to read the new weights"
    if (name := llm.vllm_config.load_config.load_format) not in _SAFETENSORS_FORMATS:
        return f"with load_format={name!r} it does not read a safetensors checkpoint"
    if getattr(llm.model_config.hf_config, "quantization_config", None):
        return "its checkpoint is quantized; start it from the unquantized model"
    return None


class WeightControl:
    """Which weights vLLM has, and whether it is awake."""

    def __init__(self, llm: AsyncLLM, setup: EngineSetup, pinned: PinnedSessions) -> None:
        self._llm = llm
        self._pinned = pinned
        self.checkpoint = StagedCheckpoint(setup, llm.model_config.dtype)
        self.versions: dict[str, str] = {}
        """The caller's name for each of the labels that vLLM has had for its weights."""
        self._table = self.checkpoint.embedding_table()
        self._files_lock = asyncio.Lock()
        self._is_asleep = False
        self._version_to_load: str | None = None
        self._has_failed = False

    async def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        async with self._files_lock:
            return await asyncio.to_thread(self._table.rows, token_ids)

    async def load(self, weights: Weights, version: str) -> None:
        """Load the weights now, or on waking. After a failure vLLM stays paused."""
        self._has_failed = True
        if not self._is_asleep:
            await self._pause_and_clear()
        async with self._files_lock:
            await asyncio.to_thread(self.checkpoint.write, weights)
            self._table = self.checkpoint.embedding_table()
        self._version_to_load = version
        if not self._is_asleep:
            await self._reload(version)
        self._has_failed = False
        await self._resume()

    async def sleep(self) -> None:
        await self._pause_and_clear()
        await while_alive(self._llm, self._llm.sleep(level=1))
        self._is_asleep = True

    async def wake(self) -> None:
        # The KV cache comes last, so that loading can use its memory.
        await while_alive(self._llm, self._llm.wake_up(["weights"]))
        if self._version_to_load is not None and not self._has_failed:
            await self._reload(self._version_to_load)
        await while_alive(self._llm, self._llm.wake_up())
        self._is_asleep = False
        await self._resume()

    async def reset_cache(self) -> None:
        if not self._is_asleep:  # Sleeping has cleared them.
            await self._pause_and_clear()
            await self._resume()

    async def _pause_and_clear(self) -> None:
        """Running requests lose their KV cache, and compute it again when they resume."""
        llm = self._llm
        await self._pinned.suspend()
        await while_alive(llm, llm.pause_generation(mode="keep", clear_cache=False))
        # A pinned turn that ended just before the pause holds its cache until we have read its
        # last output and closed its stream. Until then vLLM refuses to clear anything.
        for attempts_left in reversed(range(_CLEAR_ATTEMPTS)):
            try:
                await while_alive(llm, llm.pause_generation(mode="keep", clear_cache=True))
                break
            except Exception as error:
                if isinstance(error, EngineError) or not attempts_left:
                    raise
            await asyncio.sleep(0.1)

    async def _reload(self, version: str) -> None:
        llm, folder = self._llm, str(self.checkpoint.folder)
        await while_alive(llm, llm.collective_rpc("promptwire_reload", args=(folder,)))
        # A label of our own, since the caller's name could be that of vLLM's first weights.
        label = f"update-{len(self.versions)}"
        self.versions[label] = version
        await while_alive(llm, llm.update_weight_version(label))
        self._version_to_load = None

    async def _resume(self) -> None:
        if not self._is_asleep and not self._has_failed:
            await while_alive(self._llm, self._llm.resume_generation())
            self._pinned.resume()
