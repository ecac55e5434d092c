"""A session's turn, from its start until it is kept or dropped."""

from promptwire.engine_bridge._request import Call, Plan, Runner, Stream, params_for
from promptwire.engine_bridge._results import Delta
from promptwire.inputs import InputError, ids_of
from promptwire.preprocess._prepare import Context, extend


def plan_turn(
    runner: Runner, call: Call, context: Context, session_id: str, pin: bool, streaming: bool
) -> tuple[Plan, Context]:
    """The plan for a turn, and the context with the turn's chunk in it. This blocks."""
    planner = runner.planner
    planner.check_generates()
    limit = planner.context_limit
    if call.truncate and call.max_length is None:
        used = 0 if context.inputs is None else len(ids_of(context.inputs))
        limit = planner.truncation_limit(call.params, used)
    with runner.pipeline.rollback_on_error():
        context, prepared = extend(
            runner.pipeline,
            context,
            call.prompt,
            max_length=call.max_length,
            truncate=call.truncate,
            limit=limit,
            generate=call.params.max_tokens != 0,
            with_tensors=planner.with_tensors,
        )
        assert context.inputs is not None
        params = params_for(prepared, call)
        if params.n > 1:
            raise InputError(f"n is {params.n}, but a turn has one reply; use session.fork()")
        if prepared.is_chat and (params.max_tokens == 0) != (call.params.max_tokens == 0):
            raise InputError("in a session, max_tokens=0 goes in the turn's SamplingParams alone")
        plan = planner.plan(
            prepared,
            context.inputs,
            params,
            session_id=session_id,
            pin=pin,
            streaming=streaming,
            chat_state=context.chat,
        )
    return plan, context


class OpenTurn:
    """A turn that has begun, and is not yet part of the session."""

    runner: Runner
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

    def begin(self, runner: Runner, context: Context, stream: Stream) -> None:
        self.runner, self.context, self.stream = runner, context, stream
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
