"""The vLLM engine: sends requests to a running `AsyncLLM`, and shuts it down."""

import asyncio
import atexit
import dataclasses
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext

import torch
from transformers import TokenizersBackend
from vllm.exceptions import VLLMClientError
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.shared.grammar import check_grammar
from promptwire.engine_bridge._engines.vllm import internals
from promptwire.engine_bridge._engines.vllm.adapters import Adapters
from promptwire.engine_bridge._engines.vllm.capabilities import CAPABILITIES
from promptwire.engine_bridge._engines.vllm.errors import engine_died, error_text, while_alive
from promptwire.engine_bridge._engines.vllm.gate import Gate, batch_kind
from promptwire.engine_bridge._engines.vllm.options import embeds_obstacle
from promptwire.engine_bridge._engines.vllm.outputs import OutputConverter
from promptwire.engine_bridge._engines.vllm.pinning import PinnedSessions
from promptwire.engine_bridge._engines.vllm.prompts import PromptBuilder, token_input
from promptwire.engine_bridge._engines.vllm.sampling import sampling_params, structured_params
from promptwire.engine_bridge._engines.vllm.weights import WeightControl, update_obstacle
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.engine_bridge._weights import Weights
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
        tokenizer = setup.preprocessor.tokenizer
        self.llm = llm
        self.capabilities = _capabilities(llm, setup)
        self._vocab_size = llm.model_config.get_vocab_size()
        is_fast = isinstance(tokenizer, TokenizersBackend)
        added = tokenizer.get_added_vocab() if is_fast else tokenizer.all_special_tokens
        self._added_tokens = [token for token in added if token.strip()]
        self._prompts = PromptBuilder(llm, tokenizer.all_special_ids)
        self._pinned = PinnedSessions(llm, self._prompts)
        self._weights = WeightControl(llm, setup, self._pinned)
        self._adapters = Adapters(llm, setup.preprocessor.model)
        has_adapters = "lora_adapter" in self.capabilities.parameters
        self._gate = Gate() if has_adapters and current_platform.device_type == "cpu" else None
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
            params = await self._sampling_params(request)
            name = request.params.lora_adapter
            adapter = None if name is None else await self._adapters.request(name)
            converter = OutputConverter(self.llm, request, self._weights.versions)
            async with self._gate.admit(batch_kind(request)) if self._gate else nullcontext():
                if request.pin and request.session_id is not None:
                    turn = self._pinned.turn(
                        request.session_id, request, params, adapter, converter
                    )
                    async with aclosing(turn):
                        async for delta in turn:
                            yield delta
                    return
                prompt, request_id = await self._prompts.build(request), request.request_id
                outputs = self.llm.generate(prompt, params, request_id, lora_request=adapter)
                try:
                    async with self._pinned.room_for(request), aclosing(outputs):
                        async for output in outputs:
                            yield converter.convert(output)
                finally:
                    # vLLM itself aborts only a request that it had finished submitting.
                    await self.llm.abort(request_id)

    async def score(self, pairs: Sequence[TokenInputs]) -> list[float]:
        with self._translated_errors():
            params = [internals.pooling_params(pair.get("token_type_ids", [])) for pair in pairs]
            return await all_or_none(map(self._score, pairs, params))

    async def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        with self._translated_errors():
            return await self._weights.embed(token_ids)

    async def check_weights(self, weights: Weights) -> None:
        with self._translated_errors():
            await asyncio.to_thread(self._weights.checkpoint.check, weights)

    async def load_weights(self, weights: Weights, version: str) -> None:
        with self._translated_errors():
            await self._weights.load(weights, version)
            self._adapters.forget()

    async def sleep(self) -> None:
        with self._translated_errors():
            await self._weights.sleep()

    async def wake(self) -> None:
        with self._translated_errors():
            await self._weights.wake()

    async def reset_cache(self) -> None:
        with self._translated_errors():
            await self._weights.reset_cache()

    async def release(self, session_id: str) -> None:
        if self._closing is None:
            await self._pinned.release(session_id)

    async def aclose(self) -> None:
        if self._closing is None:
            self._closing = asyncio.ensure_future(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        # Nothing here waits for an answer from vLLM, which may hang.
        internals.fail_open_requests(self.llm)
        if self.shut_down.alive:  # At exit it has already run, and no thread can be started.
            await asyncio.to_thread(self.shut_down)
            await asyncio.to_thread(self._weights.checkpoint.delete)
        # Again, for the requests that were still being prepared the first time.
        internals.fail_open_requests(self.llm)
        atexit.unregister(self.shut_down)
        await self._pinned.release_all()

    async def _sampling_params(self, request: EngineRequest) -> SamplingParams:
        if (spec := request.params.structured_outputs) is None:
            return sampling_params(request, self._vocab_size, None)
        config = self.llm.vllm_config.structured_outputs_config
        await check_grammar(spec, strict=config.backend == "guidance")
        structured = structured_params(spec, config, self._added_tokens)
        params = sampling_params(request, self._vocab_size, structured)
        await asyncio.to_thread(internals.verify, self.llm, params)
        return params

    async def _score(self, pair: TokenInputs, params: PoolingParams) -> float:
        request_id = uuid.uuid4().hex
        try:
            async with aclosing(self.llm.encode(token_input(pair), params, request_id)) as outputs:
                logits = [output.outputs.data async for output in outputs][-1]
        finally:
            await self.llm.abort(request_id)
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


def _capabilities(llm: AsyncLLM, setup: EngineSetup) -> Capabilities:
    """What vLLM can do with this model and these options."""
    config, media = llm.model_config, internals.media_limits(llm)
    generates = config.runner_type == "generate"
    has_adapters = llm.vllm_config.lora_config is not None
    no_updates = update_obstacle(llm)
    no_embeds = embeds_obstacle(config) or (
        "enable_prompt_embeds is off, by engine_options or because vLLM did not start with it"
    )
    reasons = {"embeds": no_embeds, "mixed_embeds": no_embeds, "update_weights": no_updates}
    enabled = {
        "embeds": config.enable_prompt_embeds,
        "mixed_embeds": config.enable_prompt_embeds,
        "encoder_decoder": config.is_encoder_decoder,
        "cached_tokens": llm.vllm_config.cache_config.enable_prefix_caching,
        "score": not generates,
        "pin": generates and not config.is_encoder_decoder,
        "update_weights": no_updates is None,
        # A CPU has no device memory to free, and vLLM refuses the option there.
        "sleep": config.enable_sleep_mode or current_platform.device_type == "cpu",
        **{modality: media.get(modality, 0) > 0 for modality in ("image", "audio", "video")},
    }
    return dataclasses.replace(
        CAPABILITIES,
        features=frozenset(name for name in CAPABILITIES.features if enabled.get(name, True)),
        parameters=CAPABILITIES.parameters - (set() if has_adapters else {"lora_adapter"}),
        max_model_len=config.max_model_len,
        max_logprobs=None if config.max_logprobs == -1 else config.max_logprobs,
        logprobs_mode=setup.logprobs_mode,
        refusals={**CAPABILITIES.refusals, **{name: why for name, why in reasons.items() if why}},
    )
