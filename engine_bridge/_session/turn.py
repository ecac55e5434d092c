"""A session's turn, from its start until it is kept or dropped."""

from promptwire.engine_bridge._request import Plan, Runtime, Stream
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import InputError
from promptwire.preprocess._prepare import Context


class OpenTurn:
    """A turn that has begun, and is not yet part of the session."""

    runtime: Runtime
    plan: Plan
    context: Context
    stream: Stream

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        self.is_working = True
        """It is being preprocessed, or its result is being made."""
        self._error: InputError | None = None
        self._begun = False

    @property
    def is_busy(self) -> bool:
        return self._error is None and (self.is_working or self.stream.is_awaited)

    def begin(self, runtime: Runtime, plan: Plan, context: Context, stream: Stream) -> None:
        self.runtime, self.plan, self.context, self.stream = runtime, plan, context, stream
        self._begun, self.is_working = True, False

    def add(self, delta: Delta) -> None:
        self.check_alive()
        self.deltas.append(delta)

    def check_alive(self) -> None:
        if self._error is not None:
            raise self._error

    async def drop(self, reason: str) -> None:
        self._error = InputError(reason)
        if self._begun:
            self.stream.abort(self._error)
            await self.stream.wait_idle()
