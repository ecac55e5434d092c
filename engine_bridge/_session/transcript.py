"""What a session remembers. It is never changed in place, so forks can share it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from promptwire.engine_bridge._protocol import FinishReason
from promptwire.engine_bridge._results import Output
from promptwire.inputs import InputError
from promptwire.preprocess._prepare import Context, Mark, Pipeline, mark, rewind

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One turn of a session.

    In the ids of its segment, its chunk is `[start:reply_start]`, and its reply is
    `[reply_start:end]`. The last segment's ids are `session.token_ids`.
    """

    start: int
    reply_start: int
    end: int
    text: str
    """The reply's text."""
    finish_reason: FinishReason
    stop_reason: str | int | None
    logprobs: tuple[float, ...] | None = field(repr=False)
    """One for each id of the reply, or `None` if the engine gives none."""
    policy_versions: tuple[str | None, ...] | None = field(default=None, repr=False)
    """One for each id of the reply, or `None` if it came before any update of the weights."""
    segment: int = 0
    """How many times the session had dropped old turns before this one."""


@dataclass(frozen=True)
class Segment:
    """A stretch of a session in which the context only grows."""

    context: Context
    carried_ids: int = 0
    """How many ids it starts with that repeat the segment before. None counts as sampled."""
    carried_messages: int = 0


@dataclass(frozen=True)
class Transcript:
    """A session's contexts and its finished turns."""

    segments: tuple[Segment, ...]
    turns: tuple[Turn, ...] = ()
    marks: tuple[Mark | None, ...] = ()
    """For each turn, what `rewind` needs. A file of version 1 may not tell it."""

    @classmethod
    def empty(cls, cache_salt: str | None = None) -> "Transcript":
        return cls((Segment(Context(cache_salt=cache_salt)),))

    @property
    def context(self) -> Context:
        return self.segments[-1].context

    def turns_of(self, segment: int) -> list[Turn]:
        return [turn for turn in self.turns if turn.segment == segment % len(self.segments)]

    def with_segment(self, segment: Segment) -> "Transcript":
        return dataclasses.replace(self, segments=(*self.segments, segment))

    def with_turn(self, context: Context, reply: Output, *, resumes: bool) -> "Transcript":
        """The transcript with one more turn, or with a longer last turn if this one `resumes` it.

        `context` ends with the reply, which is the whole of it also where it was resumed.
        """
        kept = len(self.turns) - resumes
        turn = Turn(
            start=self.turns[-1].start if resumes else self.context.length,
            reply_start=context.length - len(reply.token_ids),
            end=context.length,
            text=reply.text,
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_reason,
            logprobs=None if reply.logprobs is None else tuple(reply.logprobs),
            policy_versions=None if reply.policy_versions is None else tuple(reply.policy_versions),
            segment=len(self.segments) - 1,
        )
        return Transcript(
            (*self.segments[:-1], dataclasses.replace(self.segments[-1], context=context)),
            (*self.turns[:kept], turn),
            (*self.marks[:kept], mark(context)),
        )

    def first_turns(self, pipeline: Pipeline, count: int) -> "Transcript":
        """The transcript as it was after that many turns."""
        if count == 0:
            return Transcript.empty(self.context.cache_salt)
        last, last_mark = self.turns[count - 1], self.marks[count - 1]
        if last_mark is None:
            raise InputError(
                f"this session's file, of format version 1, does not show where the chat stood "
                f"after turn {count}; fork it at another turn"
            )
        segment = self.segments[last.segment]
        context = rewind(pipeline, segment.context, last.end, last_mark)
        segments = (*self.segments[: last.segment], dataclasses.replace(segment, context=context))
        return Transcript(segments, self.turns[:count], self.marks[:count])

    def sampled_mask(self, segment: int = -1) -> list[bool]:
        return self._by_position(segment, lambda turn: None, sampled=True, other=False)

    def logprobs(self, segment: int = -1) -> list[float]:
        # For a sampled id, 0.0 would claim that the model was certain.
        return self._by_position(segment, lambda turn: turn.logprobs, sampled=math.nan, other=0.0)

    def policy_versions(self, segment: int = -1) -> list[str | None]:
        return self._by_position(
            segment, lambda turn: turn.policy_versions, sampled=None, other=None
        )

    def _by_position(
        self,
        segment: int,
        recorded: Callable[[Turn], Sequence[_T] | None],
        *,
        sampled: _T,
        other: _T,
    ) -> list[_T]:
        """A value for each position: what its turn recorded, or else `sampled` or `other`."""
        values: list[_T] = []
        for turn in self.turns_of(segment):
            values += [other] * (turn.reply_start - len(values))
            values += recorded(turn) or [sampled] * (turn.end - turn.reply_start)
        return values
