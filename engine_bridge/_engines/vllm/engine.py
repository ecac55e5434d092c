"""The vLLM engine: sends requests to a running `AsyncLLM`, and shuts it down."""

import asyncio
import atexit
import dataclasses
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext

import torch
from vllm.exceptions import VLLMClientError
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable
from promptwire.engine_bridge._engines.vllm import internals
from promptwire.engine_bridge._engines.vllm.adapters import Adapters
from promptwire.engine_bridge._engines.vllm.capabilities import CAPABILITIES
from promptwire.engine_bridge._engines.vllm.errors import engine_died, error_text, while_alive
from promptwire.engine_bridge._engines.vllm.gate import Gate
from promptwire.engine_bridge._engines.vllm.outputs import engine_output
from promptwire.engine_bridge._engines.vllm.pinning import PinnedSessions
from promptwire.engine_bridge._engines.vllm.prompts import PromptBuilder, token_input
from promptwire.engine_bridge._engines.vllm.sampling import sampling_params
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import (
    EngineError,
    InputError,
    PromptwireError,
    TokenInputs,
    UnsupportedError,
)
from promptwire.inputs._system.concurrency import all_or_none


class VllmEngine:
    """An `Engine` that owns an `AsyncLLM`. Create it off the event loop, then await `connect`."""

    def __init__(self, llm: AsyncLLM, setup: EngineSetup) -> None:
        internals.check_internals(llm)
        model, config = setup.preprocessor.model, llm.model_config
        self.llm = llm
        self.capabilities = _capabilities(llm)
        self._vocab_size = config.get_vocab_size()
        prompts = PromptBuilder(llm, setup.preprocessor.tokenizer.all_special_ids)
        self._pinned = PinnedSessions(llm, prompts)
        self._adapters = Adapters(llm, model)
        has_adapters = "lora_adapter" in self.capabilities.parameters
        self._gate = Gate() if has_adapters and current_platform.device_type == "cpu" else None
        self._table = EmbeddingTable(model, config.dtype, setup.options)
        self._closing: asyncio.Future[None] | None = None
        # Registered last, so that it runs before multiprocessing waits for vLLM's processes.
        self.shut_down = weakref.finalize(self, internals.shut_down, llm)
        atexit.register(self.shut_down)

    async def connect(self) -> None:
        """Fetch vLLM's supported tasks now, so that the first request need not wait for them."""
        try:
            with self._translated_errors():
                await while_alive(self.llm, self.llm.get_supported_tasks())
        except BaseException:
            await self.aclose()
            raise

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        with self._translated_errors():
            params = sampling_params(request, self._vocab_size)
            if params.structured_outputs is not None:
                await asyncio.to_thread(internals.check_grammar, self.llm, params)
            name = request.params.lora_adapter
            adapter = None if name is None else await self._adapters.request(name)
            if request.pin and request.session_id is not None:
                outputs = self._pinned.turn(request.session_id, request, params, adapter)
            else:
                outputs = self._pinned.unpinned(request, params, adapter)
            first, finished = True, False
            async with self._gate.admit(adapter is None) if self._gate else nullcontext():
                try:
                    async with aclosing(outputs):
                        async for output in outputs:
                            delta = engine_output(output, request, first=first)
                            first, finished = False, delta.finish_reason is not None
                            yield delta
                finally:
                    if not finished and self._closing is None:
                        # vLLM aborts only a request that it had finished submitting.
                        await self.llm.abort(request.request_id)

    async def score(self, pairs: Sequence[TokenInputs]) -> list[float]:
        with self._translated_errors():
            params = [internals.pooling_params(pair.get("token_type_ids", [])) for pair in pairs]
            return await all_or_none(map(self._score, pairs, params))

    async def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        with self._translated_errors():
            return await asyncio.to_thread(self._table.rows, token_ids)

    async def release(self, session_id: str) -> None:
        if self._closing is None:
            await self._pinned.release(session_id)

    async def aclose(self) -> None:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self._pinned.release_all()
        finally:
            internals.fail_open_requests(self.llm)
            if self.shut_down.alive:  # At exit it has already run, and no thread can be started.
                await asyncio.to_thread(self.shut_down)
            # Again, for the requests that were still being prepared the first time.
            internals.fail_open_requests(self.llm)
            atexit.unregister(self.shut_down)

    async def _score(self, pair: TokenInputs, params: PoolingParams) -> float:
        outputs = self.llm.encode(token_input(pair), params, uuid.uuid4().hex)
        async with aclosing(outputs):
            logits = [output.outputs.data async for output in outputs][-1]
        if logits.numel() == 0:
            raise EngineError("vLLM gave no score; its log is on standard error")
        if logits.numel() > 1:
            raise UnsupportedError(f"score needs a model with one label, not {logits.numel()}")
        return float(logits.item())

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Refuse to run on a closed or dead engine, and translate vLLM's errors."""
        if self._closing is not None:
            raise EngineError("the vLLM engine is closed")
        if self.llm.errored:
            raise engine_died()
        try:
            yield
        except Exception as error:
            if self._closing is not None:
                raise EngineError("the vLLM engine was closed during the request") from error
            if isinstance(error, PromptwireError):
                raise
            if isinstance(error, EngineDeadError):
                raise engine_died() from error
            if isinstance(error, VLLMClientError):
                raise InputError(f"vLLM refused the request: {error_text(error)}") from error
            raise EngineError(f"vLLM failed the request: {error_text(error)}") from error


def _capabilities(llm: AsyncLLM) -> Capabilities:
    """What vLLM can do with this model and these options."""
    config, media = llm.model_config, internals.media_limits(llm)
    generates = config.runner_type == "generate"
    has_adapters = llm.vllm_config.lora_config is not None
    enabled = {
        "embeds": config.enable_prompt_embeds,
        "mixed_embeds": config.enable_prompt_embeds,
        "encoder_decoder": config.is_encoder_decoder,
        "cached_tokens": llm.vllm_config.cache_config.enable_prefix_caching,
        "score": not generates,
        "pin": generates and not config.is_encoder_decoder,
        **{modality: media.get(modality, 0) > 0 for modality in ("image", "audio", "video")},
    }
    return dataclasses.replace(
        CAPABILITIES,
        features=frozenset(name for name in CAPABILITIES.features if enabled.get(name, True)),
        parameters=CAPABILITIES.parameters - (set() if has_adapters else {"lora_adapter"}),
        max_model_len=config.max_model_len,
        max_logprobs=None if config.max_logprobs == -1 else config.max_logprobs,
    )
