"""A session's turns, pulled one at a time from whatever iterable the caller gave."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Self, TypeAlias, TypeGuard

from promptwire.engine_bridge._request import Call
from promptwire.engine_bridge._session.record import SessionHost
from promptwire.inputs import InputError, StreamingInput
from promptwire.inputs._system import is_array, is_tensor
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side

Chunks: TypeAlias = AsyncIterable[StreamingInput] | Iterable[StreamingInput]


def is_chunks(value: object) -> TypeGuard[Chunks]:
    """Whether a value is a session's turns, and not one prompt."""
    if isinstance(value, Sequence):
        return isinstance(next(iter(value), None), StreamingInput)
    if isinstance(value, Mapping) or is_array(value) or is_tensor(value):
        return False
    return isinstance(value, AsyncIterable | Iterable)


def check_chunk(chunk: object, index: int) -> StreamingInput:
    if not isinstance(chunk, StreamingInput):
        raise InputError(
            f"chunk {index} must be a StreamingInput, not {describe(chunk)}; "
            "wrap it as StreamingInput(prompt)"
        )
    return chunk


class TurnCalls:
    """The calls in a prompt or an iterable of chunks.

    A prompt or a list is copied at once. A generator's chunk is copied when it is pulled.
    """

    def __init__(
        self,
        host: SessionHost,
        source: object,
        params: object,
        max_length: int | None,
        truncate: Side | None,
    ) -> None:
        self._host, self._arguments = host, (params, max_length, truncate)
        self._copied: Iterator[Call | InputError] = iter(())
        self._chunks: AsyncIterator[object] | Iterator[object] = iter(())
        self._count = 0
        self._is_one_prompt = not is_chunks(source)
        if not is_chunks(source):
            self._copied = iter([self._check(source)])
        elif isinstance(source, Sequence):
            self._copied = iter([self._check(chunk) for chunk in source])
        else:
            self._chunks = aiter(source) if isinstance(source, AsyncIterable) else iter(source)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Call:
        call = next(self._copied, None) or self._check(await self._pull())
        if isinstance(call, InputError):
            raise call
        return call

    async def aclose(self) -> None:
        """Close the caller's generator, if it is one."""
        if hasattr(self._chunks, "aclose"):
            await self._chunks.aclose()
        elif hasattr(self._chunks, "close"):
            self._chunks.close()

    async def _pull(self) -> object:
        if isinstance(self._chunks, AsyncIterator):
            async with self._host.until_closed():
                return await anext(self._chunks)
        for chunk in self._chunks:
            return chunk
        raise StopAsyncIteration

    def _check(self, chunk: object) -> Call | InputError:
        """The error is returned, so that it can be raised when the reader gets to this turn."""
        self._count += 1
        try:
            prompt = chunk if self._is_one_prompt else check_chunk(chunk, self._count - 1)
            return self._host.checker.check(prompt, *self._arguments)
        except InputError as error:
            return error
