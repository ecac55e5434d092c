"""A session's turns, pulled one at a time from whatever iterable the caller gave."""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Self, TypeGuard

from promptwire.engine_bridge._request import Call, CallReader, Chunks, defer_error
from promptwire.inputs import InputError, StreamingInput
from promptwire.inputs._system import is_array, is_tensor
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side

_END = object()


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
        reader: CallReader,
        source: object,
        params: object,
        max_length: int | None,
        truncate: Side | None,
    ) -> None:
        self._read = partial(reader.read, params=params, max_length=max_length, truncate=truncate)
        self._copied: Iterator[Callable[[], Call]] = iter(())
        self._chunks: AsyncIterator[object] | Iterator[object] = iter(())
        self._count = 0
        if not is_chunks(source):
            self._copied = iter([defer_error(partial(self._read, source))])
        elif isinstance(source, Sequence):
            self._copied = iter([defer_error(partial(self._read_chunk, chunk)) for chunk in source])
        else:
            self._chunks = aiter(source) if isinstance(source, AsyncIterable) else iter(source)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Call:
        if (call := next(self._copied, None)) is not None:
            return call()
        if isinstance(self._chunks, Iterator):
            chunk = next(self._chunks, _END)
        else:
            chunk = await anext(self._chunks, _END)
        if chunk is _END:
            raise StopAsyncIteration
        return self._read_chunk(chunk)

    async def aclose(self) -> None:
        """Close the caller's generator, if it is one."""
        if hasattr(self._chunks, "aclose"):
            await self._chunks.aclose()
        elif hasattr(self._chunks, "close"):
            self._chunks.close()

    def _read_chunk(self, chunk: object) -> Call:
        self._count += 1
        return self._read(check_chunk(chunk, self._count - 1))
