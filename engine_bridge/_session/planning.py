"""Plans a session's next request: a new turn, or the rest of the last one. All of it blocks."""

import dataclasses
from dataclasses import dataclass

from promptwire.engine_bridge._request import Call, Plan, Runner, least_room, new_id, params_for
from promptwire.engine_bridge._session.options import SessionOptions
from promptwire.engine_bridge._session.transcript import Segment, Transcript
from promptwire.inputs import ContextLengthError, InputError, SamplingParams, unchecked_copy
from promptwire.preprocess._prepare import (
    Context,
    Prepared,
    drop_oldest_turns,
    extend,
    messages_of,
    open_reply,
)


@dataclass(frozen=True)
class TurnPlan:
    """A request, and what the session will be made from once it has its reply."""

    plan: Plan
    transcript: Transcript
    """The earlier turns. It ends with a new segment if old turns had to be dropped."""
    context: Context
    """The context that the reply continues."""
    session_id: str
    """A new segment has a new one, since an engine expects a session's context only to grow."""
    resumes: bool


@dataclass(frozen=True)
class TurnPlanner:
    """Plans one request of a session. `streaming` says whether the caller reads the deltas."""

    runner: Runner
    transcript: Transcript
    options: SessionOptions
    session_id: str
    streaming: bool

    def plan_turn(self, call: Call) -> TurnPlan:
        self.runner.planner.check_generates()
        with self.runner.pipeline.rollback_on_error():
            if self.options.on_overflow == "error" or not self.transcript.turns:
                return self._plan_chunk(call, *self._extend(call))
            return self._plan_dropping_turns(call)

    def plan_resume(self, params: SamplingParams) -> TurnPlan:
        last = self.transcript.turns[-1] if self.transcript.turns else None
        if last is None or (last.finish_reason == "stop" and not isinstance(last.stop_reason, str)):
            state = "has no turn yet" if last is None else "has a last reply that is complete"
            raise InputError(f"there is nothing to resume: the session {state}")
        if params.max_tokens == 0:
            raise InputError("max_tokens is 0, so there is nothing to resume with")
        if params.structured_outputs and last.end > last.reply_start:
            raise InputError(
                "structured_outputs cannot apply to the rest of a reply; "
                "fork the session before this turn, and run the turn again"
            )
        context = open_reply(self.runner.pipeline, self.transcript.context)
        assert context.inputs is not None
        prepared = Prepared(context.inputs, None if context.chat is None else {"messages": []})
        earlier_text = last.text if last.stop_reason is None else ""
        return self._plan(prepared, context, params, resumed_text=earlier_text)

    def _plan_dropping_turns(self, call: Call) -> TurnPlan:
        """Drop old turns if the chunk and its reply would not fit.

        Half of the room is freed at once, so that the next turns find their prefix in the cache.
        """
        pipeline, limit = self.runner.pipeline, self.runner.planner.context_limit
        before, wanted = self.transcript.context, call.params.max_tokens
        reply_room = limit // 4 if wanted is None else min(wanted, limit // 2)
        room = limit - max(reply_room, least_room(call.params))
        context, prepared = self._extend_within(before.length + limit, call)
        if context.length <= room:
            return self._plan_chunk(call, context, prepared)

        starts = sorted({0, *(turn.start for turn in self.transcript.turns_of(-1))})
        kept_room = max(0, room // 2 - (context.length - before.length))
        kept = drop_oldest_turns(
            pipeline,
            before,
            starts,
            kept_room,
            self.runner.planner.with_tensors,
            following=call.prompt,
        )
        planner = self
        if kept is not None:
            segment = Segment(kept, kept.length, len(messages_of(pipeline, kept)))
            transcript = self.transcript.with_segment(segment)
            planner = dataclasses.replace(self, transcript=transcript, session_id=new_id())
        return planner._plan_chunk(call, *planner._extend(call))

    def _extend(self, call: Call) -> tuple[Context, Prepared]:
        """Append the chunk. A cut leaves the reply its room, or else the least that it needs."""
        planner, used = self.runner.planner, self.transcript.context.length
        limit = planner.context_limit
        if not call.truncate or call.max_length is not None:
            return self._extend_within(limit, call)
        for cut_to in planner.truncation_limit(call.params, used), limit - least_room(call.params):
            try:
                return self._extend_within(cut_to, call)
            except ContextLengthError as error:
                length = error.length
        raise ContextLengthError(
            f"the session has {used:,} tokens and the context holds {limit:,}, which leaves no "
            "room for this chunk and a reply; truncate cuts only the chunk, so open the session "
            'with on_overflow="drop_oldest_turns"',
            length,
            limit,
        )

    def _extend_within(self, limit: int, call: Call) -> tuple[Context, Prepared]:
        return extend(
            self.runner.pipeline,
            self.transcript.context,
            call.prompt,
            max_length=call.max_length,
            truncate=call.truncate,
            limit=limit,
            generate=call.params.max_tokens != 0,
            with_tensors=self.runner.planner.with_tensors,
        )

    def _plan_chunk(self, call: Call, context: Context, prepared: Prepared) -> TurnPlan:
        params = params_for(prepared, call)
        if prepared.is_chat and (params.max_tokens == 0) != (call.params.max_tokens == 0):
            raise InputError("in a session, max_tokens=0 goes in the turn's SamplingParams alone")
        return self._plan(prepared, context, params)

    def _plan(
        self,
        prepared: Prepared,
        context: Context,
        params: SamplingParams,
        resumed_text: str | None = None,
    ) -> TurnPlan:
        if params.n > 1:
            raise InputError(f"n is {params.n}, but a turn has one reply; use session.fork()")
        assert context.inputs is not None
        resumes = resumed_text is not None
        turn = len(self.transcript.turns) - resumes
        plan = self.runner.planner.plan(
            prepared,
            context.inputs,
            unchecked_copy(params, seed=self.options.turn_seed(params.seed, turn, context.length)),
            session_id=self.session_id,
            pin=self.options.pin,
            streaming=self.streaming,
            chat_state=context.chat,
        )
        plan = dataclasses.replace(plan, turn=turn, earlier_text=resumed_text or "")
        return TurnPlan(plan, self.transcript, context, self.session_id, resumes)
