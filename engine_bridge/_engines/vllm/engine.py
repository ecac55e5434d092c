"""The engine: requests to a running `AsyncLLM`, and its end."""

import asyncio
import atexit
import dataclasses
import weakref
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext

import torch
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable
from promptwire.engine_bridge._engines.vllm.adapters import Adapters
from promptwire.engine_bridge._engines.vllm.capabilities import CAPABILITIES
from promptwire.engine_bridge._engines.vllm.failures import engine_died, translated, while_alive
from promptwire.engine_bridge._engines.vllm.gate import Gate
from promptwire.engine_bridge._engines.vllm.outputs import engine_output
from promptwire.engine_bridge._engines.vllm.pinning import PinnedSessions
from promptwire.engine_bridge._engines.vllm.prompts import PromptBuilder
from promptwire.engine_bridge._engines.vllm.sampling import sampling_params
from promptwire.engine_bridge._engines.vllm.scoring import score_pairs
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, PromptwireError, TokenInputs


class VllmEngine:
    """An `Engine` over an `AsyncLLM`, which it owns. It is built off the loop, then connected."""

    def __init__(self, llm: AsyncLLM, setup: EngineSetup) -> None:
        model, config = setup.preprocessor.model, llm.model_config
        self.llm = llm
        self.capabilities = _capabilities(llm)
        self._vocab_size = config.get_vocab_size()
        special_ids = setup.preprocessor.tokenizer.all_special_ids
        self._prompts = PromptBuilder(config, llm.renderer, special_ids)
        self._pinned = PinnedSessions(llm, self._prompts)
        self._adapters = Adapters(llm, model)
        has_adapters = "lora_adapter" in self.capabilities.parameters
        self._gate = Gate() if has_adapters and current_platform.device_type == "cpu" else None
        self._table = EmbeddingTable(model, config.dtype, setup.options)
        self._closing: asyncio.Future[None] | None = None
        # Registered last, so that it runs before multiprocessing waits for vLLM's processes.
        self.shut_down = weakref.finalize(self, _shut_down, llm)
        atexit.register(self.shut_down)

    async def connect(self) -> None:
        """Make the one call to the engine process that a request would otherwise wait for."""
        try:
            with self._our_errors():
                await while_alive(self.llm, self.llm.get_supported_tasks())
        except BaseException:
            await self.aclose()
            raise

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        with self._our_errors():
            params = sampling_params(request, self._vocab_size)
            if params.structured_outputs is not None:
                await asyncio.to_thread(self._check_grammar, params)
            name = request.params.lora_adapter
            adapter = None if name is None else await self._adapters.request(name)
            if request.pin and request.session_id is not None:
                outputs = self._pinned.turn(request.session_id, request, params, adapter)
            else:
                outputs = self._unpinned(request, params, adapter)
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
        with self._our_errors():
            return await score_pairs(self.llm, pairs)

    async def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        with self._our_errors():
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
            # Left running, this task would log the end that we ask for as a crash.
            if self.llm.output_handler is not None:
                self.llm.output_handler.cancel()
            # It would also have told the open requests. The second call is for those that were
            # being prepared during the first.
            self.llm.output_processor.propagate_error(EngineDeadError())
            if self.shut_down.alive:  # At exit it has run, and no thread can be started.
                await asyncio.to_thread(self.shut_down)
            self.llm.output_processor.propagate_error(EngineDeadError())
            atexit.unregister(self.shut_down)

    async def _unpinned(
        self, request: EngineRequest, params: SamplingParams, adapter: LoRARequest | None
    ) -> AsyncGenerator[RequestOutput, None]:
        prompt = await self._prompts.build(request)
        with self._pinned.beside(request):
            await self._pinned.make_room()
            outputs = self.llm.generate(prompt, params, request.request_id, lora_request=adapter)
            async with aclosing(outputs):
                async for output in outputs:
                    yield output

    def _check_grammar(self, params: SamplingParams) -> None:
        """vLLM would do this on the loop, where the imports of its first time take seconds."""
        config = self.llm.vllm_config
        params.verify(
            config.model_config,
            config.speculative_config,
            config.structured_outputs_config,
            self.llm.renderer.tokenizer,
        )

    def _check_open(self) -> None:
        if self._closing is not None:
            raise EngineError("the vLLM engine is closed")
        if self.llm.errored:
            raise engine_died()

    @contextmanager
    def _our_errors(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except Exception as error:
            if self._closing is not None:
                raise EngineError("the vLLM engine was closed during the request") from error
            if isinstance(error, PromptwireError):
                raise
            raise translated(error) from error


def _shut_down(llm: AsyncLLM) -> None:
    llm.shutdown()
    # Its finaliser shuts down again, which fails with a traceback once Python is exiting.
    vars(llm)["shutdown"] = lambda timeout=None: None


def _capabilities(llm: AsyncLLM) -> Capabilities:
    """What vLLM can do with this model and these options."""
    config, processor = llm.model_config, llm.renderer.mm_processor
    generates = config.runner_type == "generate"
    media = processor.info.allowed_mm_limits if processor else {}
    has_adapters = llm.vllm_config.lora_config is not None
    holds = {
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
        features=frozenset(name for name in CAPABILITIES.features if holds.get(name, True)),
        parameters=CAPABILITIES.parameters - (set() if has_adapters else {"lora_adapter"}),
        max_model_len=config.max_model_len,
        max_logprobs=None if config.max_logprobs == -1 else config.max_logprobs,
    )
