"""Sessions over vLLM's streaming input, which keeps their KV cache between turns.

Every request has its session's whole context, so a stream is never needed: when it cannot give what
an ordinary request would, or its cache is wanted, it is closed, and the next turn opens another.
"""

import asyncio
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vllm.engine.protocol import StreamingInput
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.vllm.prompts import EngineInput, PromptBuilder
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import EngineError, UnsupportedError, decoder_side, ids_of


@dataclass(eq=False, kw_only=True)
class _Stream:
    chunks: asyncio.Queue[StreamingInput]
    outputs: AsyncGenerator[RequestOutput, None]
    terms: Hashable
    """What vLLM fixed when the stream opened."""
    held: list[int]
    """The context whose KV cache it holds."""
    room: int
    """The most tokens of cache that it needs until its next turn."""
    idle: bool = False


class PinnedSessions:
    """The open streams, which never hold so much that another request could not run."""

    def __init__(self, llm: AsyncLLM, prompts: PromptBuilder) -> None:
        self._llm = llm
        self._prompts = prompts
        config = llm.vllm_config
        self._block_size = config.cache_config.block_size
        # vLLM keeps one block for itself.
        self._capacity = (config.cache_config.kv_cache_size_tokens or 0) - self._block_size
        # An idle stream takes one of the scheduler's places too.
        self._max_streams = config.scheduler_config.max_num_seqs // 2
        self._streams: dict[str, _Stream] = {}
        """By session, the least recently used first."""
        self._unpinned: dict[str, int] = {}
        """The room that each open ordinary request needs."""

    @contextmanager
    def beside(self, request: EngineRequest) -> Iterator[None]:
        """Count an ordinary request while it is open, for `make_room`."""
        self._unpinned[request.request_id] = self._room(request)
        try:
            yield
        finally:
            self._unpinned.pop(request.request_id, None)

    async def make_room(self) -> None:
        """Close idle streams until the rest leave room for the largest ordinary request."""
        while self._streams and self._overfull():
            idle = next((key for key, stream in self._streams.items() if stream.idle), None)
            if idle is None:
                return
            await self.release(idle)

    async def release(self, session_id: str) -> None:
        if (stream := self._streams.pop(session_id, None)) is not None and stream.idle:
            await stream.outputs.aclose()

    async def release_all(self) -> None:
        while self._streams:
            await self.release(next(iter(self._streams)))

    async def turn(
        self,
        session_id: str,
        request: EngineRequest,
        params: SamplingParams,
        adapter: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """One turn's outputs. A turn that is left early takes its stream with it."""
        inputs = decoder_side(request.inputs)
        if inputs["type"] == "embeds":
            raise UnsupportedError(
                "vLLM's streaming input takes no embeddings; use a session without pin=True"
            )
        context = list(inputs["prompt_token_ids"])
        stream, prompt = await self._stream_for(session_id, request, params, adapter)
        resumed = len(stream.held)
        try:
            await self.make_room()
            stream.chunks.put_nowait(StreamingInput(prompt, params))
            async for output in stream.outputs:
                reply = output.outputs[0]
                context += reply.token_ids
                if resumed:
                    # vLLM would repeat the first turn's count.
                    output.num_cached_tokens = resumed
                if reply.finish_reason is not None:
                    break
                yield output
            else:
                raise EngineError("vLLM ended a pinned session in the middle of a turn")
            if reply.finish_reason in ("stop", "length"):
                # vLLM leaves a turn's last sampled token out of its context, so the next chunk
                # starts with it.
                stream.held = context[:-1]
                stream.room = self._in_blocks(len(context))
                stream.idle = self._streams.get(session_id) is stream
        finally:
            if not stream.idle:
                if self._streams.get(session_id) is stream:
                    del self._streams[session_id]
                await stream.outputs.aclose()
        await self.make_room()
        yield output

    async def _stream_for(
        self,
        session_id: str,
        request: EngineRequest,
        params: SamplingParams,
        adapter: LoRARequest | None,
    ) -> tuple[_Stream, EngineInput]:
        """The stream to run this turn on, marked as busy, and the chunk to send on it."""
        ids, terms = ids_of(decoder_side(request.inputs)), _terms(request, adapter)
        stream, room = self._streams.get(session_id), self._room(request)
        # Resumed streams keep their cache while they wait for more, so they must all fit at once.
        fits = room + sum(s.room for s in self._streams.values() if not s.idle) <= self._capacity
        if stream and stream.idle and fits and stream.terms == terms and _extends(ids, stream.held):
            prompt = {"type": "token", "prompt_token_ids": ids[len(stream.held) :]}
            del self._streams[session_id]
            stream.idle, stream.room = False, room
        else:
            prompt = await self._prompts.build(request)
            await self.release(session_id)
            chunks = asyncio.Queue[StreamingInput]()
            outputs = self._llm.generate(
                _drain(chunks), params, request.request_id, lora_request=adapter
            )
            stream = _Stream(chunks=chunks, outputs=outputs, terms=terms, held=[], room=room)
        self._streams[session_id] = stream
        return stream, prompt

    def _overfull(self) -> bool:
        pinned = sum(stream.room for stream in self._streams.values())
        largest = max(self._unpinned.values(), default=0)
        return len(self._streams) > self._max_streams or pinned + largest > self._capacity

    def _room(self, request: EngineRequest) -> int:
        return self._in_blocks(len(ids_of(decoder_side(request.inputs))) + request.max_tokens)

    def _in_blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size) * self._block_size


def _terms(request: EngineRequest, adapter: LoRARequest | None) -> Hashable:
    """What must stay the same for a stream to go on. A change of `logprobs` would kill vLLM."""
    params, inputs = request.params, decoder_side(request.inputs)
    seeded = params.seed is not None and params.temperature > 0
    if seeded or params.structured_outputs is not None or params.prompt_logprobs is not None:
        # A later chunk restarts neither the random generator nor the grammar, and its prompt is
        # not scored again. These terms equal no others.
        return object()
    media = inputs["mm_hashes"] if inputs["type"] == "multimodal" else {}
    hashes = frozenset((modality, *items) for modality, items in media.items())
    return params.logprobs, adapter, inputs.get("cache_salt"), hashes


def _extends(ids: list[int], held: list[int]) -> bool:
    return len(ids) > len(held) and ids[: len(held)] == held


async def _drain(chunks: asyncio.Queue[StreamingInput]) -> AsyncGenerator[StreamingInput, None]:
    while True:
        yield await chunks.get()
