"""Pinned sessions, which use vLLM's streaming input to keep their KV cache between turns.

Every request carries its session's whole context, so a stream can be closed at any time and the
next turn opens another. That happens when its cache is needed, or when continuing it would give
another reply than an ordinary request.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from vllm.engine.protocol import StreamingInput
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.vllm.outputs import OutputConverter
from promptwire.engine_bridge._engines.vllm.prompts import EngineInput, PromptBuilder
from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest
from promptwire.inputs import EngineError, UnsupportedError, decoder_side, ids_of


@dataclass(eq=False, kw_only=True)
class _Stream:
    """One long-lived vLLM request, which gets a chunk of input for each turn."""

    request_id: str
    chunks: asyncio.Queue[StreamingInput]
    outputs: AsyncGenerator[RequestOutput, None]
    settings: Hashable
    """What cannot change while the stream is open."""
    held: list[int]
    """The context whose KV cache it holds."""
    size: int
    """The most tokens of KV cache that it needs until its next turn."""
    sampled: int = 0
    """How many ids it has given, in all its turns."""
    idle: bool = False


class PinnedSessions:
    """The open streams. Idle ones are evicted, so that any other request can still run."""

    def __init__(self, llm: AsyncLLM, prompts: PromptBuilder) -> None:
        self._llm = llm
        self._prompts = prompts
        config = llm.vllm_config
        self._block_size = config.cache_config.block_size
        # vLLM keeps one block for itself.
        self._capacity = (config.cache_config.kv_cache_size_tokens or 0) - self._block_size
        # An idle stream still counts towards max_num_seqs.
        self._max_streams = config.scheduler_config.max_num_seqs // 2
        self._streams: dict[str, _Stream] = {}
        """By session, the least recently used first."""
        self._unpinned: dict[str, int] = {}
        """The tokens of KV cache that each open ordinary request needs."""
        self._is_suspended = False
        self._starting: set[asyncio.Event] = set()
        """For each continued stream that has given no output yet, an event for when it does."""

    @asynccontextmanager
    async def room_for(self, request: EngineRequest) -> AsyncIterator[None]:
        """Keep enough of the cache free for an ordinary request while it is open."""
        self._unpinned[request.request_id] = self._tokens_needed(request)
        try:
            await self._evict()
            yield
        finally:
            self._unpinned.pop(request.request_id, None)

    async def suspend(self) -> None:
        """Keep no cache between turns until `resume`, so that vLLM can clear its cache.

        vLLM takes the cache only from running requests. A continued stream that still waits for
        its first step has some too, so this waits for that step.
        """
        self._is_suspended = True
        while idle := [key for key, stream in self._streams.items() if stream.idle]:
            await self.release(idle[0])
        for has_started in list(self._starting):
            await has_started.wait()

    def resume(self) -> None:
        self._is_suspended = False

    async def _evict(self) -> None:
        """Close idle streams, the oldest first, until the largest ordinary request fits."""
        while self._overfull() and (idle := [key for key, s in self._streams.items() if s.idle]):
            await self.release(idle[0])

    async def release(self, session_id: str) -> None:
        if (stream := self._streams.pop(session_id, None)) is not None and stream.idle:
            await self._close(stream)

    async def release_all(self) -> None:
        while self._streams:
            await self.release(next(iter(self._streams)))

    async def turn(
        self,
        session_id: str,
        request: EngineRequest,
        params: SamplingParams,
        adapter: LoRARequest | None,
        converter: OutputConverter,
    ) -> AsyncGenerator[EngineOutput, None]:
        """Run one turn of a pinned session. If it ends early, its stream is closed."""
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "embeds":
            raise UnsupportedError(
                "vLLM's streaming input takes no embeddings; use a session without pin=True"
            )
        context = list(inputs["prompt_token_ids"])
        stream, prompt = await self._stream_for(session_id, request, params, adapter)
        resumed, has_started = len(stream.held), asyncio.Event()
        converter.position = stream.sampled
        try:
            if resumed:
                self._starting.add(has_started)
            await self._evict()
            stream.chunks.put_nowait(StreamingInput(prompt, params))
            async for output in stream.outputs:
                has_started.set()
                if resumed:
                    # vLLM would repeat the first turn's count.
                    output.num_cached_tokens = resumed
                delta = converter.convert(output)
                context += delta.token_ids
                if delta.finish_reason is not None:
                    break
                yield delta
            else:
                raise EngineError("vLLM ended a pinned session in the middle of a turn")
            # vLLM leaves a turn's last sampled token out of its context, so the next chunk starts
            # with it.
            stream.held, stream.sampled = context[:-1], converter.position
            stream.size = self._round_to_blocks(len(context))
            stream.idle = self._streams.get(session_id) is stream and not self._is_suspended
        finally:
            self._starting.discard(has_started)
            has_started.set()
            if not stream.idle:
                if self._streams.get(session_id) is stream:
                    del self._streams[session_id]
                await self._close(stream)
        await self._evict()
        yield delta

    async def _close(self, stream: _Stream) -> None:
        try:
            await stream.outputs.aclose()
        finally:
            # vLLM may have sent a waiting chunk after its own abort, which opens the request again.
            await self._llm.abort(stream.request_id)

    async def _stream_for(
        self,
        session_id: str,
        request: EngineRequest,
        params: SamplingParams,
        adapter: LoRARequest | None,
    ) -> tuple[_Stream, EngineInput]:
        """The stream to run this turn on, marked as busy, and the chunk to send on it."""
        ids, settings = ids_of(decoder_side(request.inputs)), _fixed_settings(request, adapter)
        stream, size = self._streams.get(session_id), self._tokens_needed(request)
        # Resumed streams keep their cache while they wait for more, so they must all fit at once.
        fits = size + sum(s.size for s in self._streams.values() if not s.idle) <= self._capacity
        extends = stream and len(ids) > len(stream.held) and ids[: len(stream.held)] == stream.held
        is_ready = stream and stream.idle and not self._is_suspended
        if stream and is_ready and fits and extends and stream.settings == settings:
            prompt = {"type": "token", "prompt_token_ids": ids[len(stream.held) :]}
            del self._streams[session_id]
            stream.idle, stream.size = False, size
        else:
            prompt = await self._prompts.build(request)
            await self.release(session_id)
            chunks = asyncio.Queue[StreamingInput]()
            outputs = self._llm.generate(
                _drain(chunks), params, request.request_id, lora_request=adapter
            )
            stream = _Stream(
                request_id=request.request_id,
                chunks=chunks,
                outputs=outputs,
                settings=settings,
                held=[],
                size=size,
            )
        self._streams[session_id] = stream
        return stream, prompt

    def _overfull(self) -> bool:
        pinned = sum(stream.size for stream in self._streams.values())
        largest = max(self._unpinned.values(), default=0)
        return len(self._streams) > self._max_streams or pinned + largest > self._capacity

    def _tokens_needed(self, request: EngineRequest) -> int:
        return self._round_to_blocks(len(ids_of(decoder_side(request.inputs))) + request.max_tokens)

    def _round_to_blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size) * self._block_size


def _fixed_settings(request: EngineRequest, adapter: LoRARequest | None) -> Hashable:
    """What must stay equal for a stream to continue. Changing `logprobs` would kill vLLM."""
    params, inputs = request.params, decoder_side(request.inputs)
    seeded = params.seed is not None and params.temperature > 0
    if seeded or params.structured_outputs is not None or params.prompt_logprobs is not None:
        # A later chunk restarts neither the random generator nor the grammar, and its prompt is
        # not scored again. A new object equals nothing, so the stream is never continued.
        return object()
    media = inputs["mm_hashes"] if inputs["type"] == "multimodal" else {}
    hashes = frozenset((modality, *items) for modality, items in media.items())
    return params.logprobs, adapter, inputs.get("cache_salt"), hashes


async def _drain(chunks: asyncio.Queue[StreamingInput]) -> AsyncGenerator[StreamingInput, None]:
    while True:
        yield await chunks.get()
