"""A session's turn, from its start until it is kept or dropped."""

import dataclasses
import math

from promptwire.engine_bridge._request import Runner, Stream, interrupted_delta, join_deltas
from promptwire.engine_bridge._results import Delta, Output
from promptwire.engine_bridge._session.planning import TurnPlan
from promptwire.engine_bridge._session.transcript import Transcript
from promptwire.inputs import InputError, decoder_side, ids_of
from promptwire.preprocess._prepare import append_reply
from promptwire.preprocess._tokenize import Detokenizer


class OpenTurn:
    """A turn that has begun, and is not yet part of the session."""

    runner: Runner
    planned: TurnPlan
    stream: Stream

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        """Those that the reader has taken."""
        self.is_working = True
        """It is being preprocessed, or its result is being made."""
        self.has_begun = False
        self.is_interrupted = False
        self._error: InputError | None = None

    @property
    def is_busy(self) -> bool:
        return self._error is None and (self.is_working or self.stream.is_awaited)

    @property
    def is_finished(self) -> bool:
        return bool(self.deltas) and self.deltas[-1].finish_reason is not None

    def begin(self, runner: Runner, planned: TurnPlan, stream: Stream) -> None:
        self.runner, self.planned, self.stream = runner, planned, stream
        self.has_begun, self.is_working = True, False

    def add(self, delta: Delta) -> None:
        self.check_alive()
        if not self.is_finished:
            self.deltas.append(delta)

    def interrupt(self) -> None:
        """End the reply after the deltas that the reader has. Its next delta is the last."""
        last = interrupted_delta(self.stream.plan, self.runner.pipeline.tokenizer, self.deltas)
        self.deltas.append(last)
        self.stream.end_with(last)

    def check_alive(self) -> None:
        if self._error is not None:
            raise self._error

    async def drop(self, reason: str) -> None:
        self._error = InputError(reason)
        if self.has_begun:
            self.stream.abort(self._error)
            await self.stream.wait_idle()

    def transcript(self) -> Transcript:
        """The session's transcript with this finished turn in it."""
        planned, reply = self.planned, join_deltas(self.deltas)
        context = append_reply(self.runner.pipeline, planned.context, reply.token_ids)
        if planned.resumes:
            reply = self._whole_reply(reply)
        return planned.transcript.with_turn(context, reply, resumes=planned.resumes)

    def _whole_reply(self, rest: Output) -> Output:
        """The resumed turn's earlier ids, followed by the new ones."""
        first, plan = self.planned.transcript.turns[-1], self.planned.plan
        count, added = first.end - first.reply_start, len(rest.token_ids)
        if not count:
            return rest
        ids = ids_of(decoder_side(plan.inputs))
        prompt, earlier = ids[:-count], ids[-count:]

        # A character, or a stop string, may begin in the first part and end in the second.
        decoder = Detokenizer(
            self.runner.pipeline.tokenizer,
            prompt,
            skip_special_tokens=plan.params.skip_special_tokens,
        )
        text, stop = decoder.add_all(earlier), rest.stop_reason
        if isinstance(stop, str) and not rest.text and not plan.params.include_stop_str_in_output:
            start = (text + decoder.add_all(rest.token_ids)).find(
                stop, max(0, len(text) - len(stop) + 1)
            )
            text = text if start < 0 else text[:start]

        logprobs = versions = None
        if first.logprobs or rest.logprobs:
            logprobs = [
                *(first.logprobs or [math.nan] * count),
                *(rest.logprobs or [math.nan] * added),
            ]
        if first.policy_versions or rest.policy_versions:
            versions = [
                *(first.policy_versions or [None] * count),
                *(rest.policy_versions or [None] * added),
            ]
        return dataclasses.replace(
            rest,
            text=text + rest.text,
            token_ids=earlier + rest.token_ids,
            logprobs=logprobs,
            policy_versions=versions,
        )
