"""What a session remembers. It is never changed in place, so forks can share it."""

import math
from dataclasses import dataclass, field

from promptwire.engine_bridge._protocol import FinishReason
from promptwire.engine_bridge._results import Output
from promptwire.inputs import ids_of
from promptwire.preprocess._prepare import Context


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One turn of a session.

    Its chunk is `token_ids[start:reply_start]`, and its reply is `token_ids[reply_start:end]`.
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


@dataclass(frozen=True)
class Transcript:
    """A session's context and its finished turns."""

    context: Context
    turns: tuple[Turn, ...] = ()

    @property
    def token_ids(self) -> list[int]:
        """The context's own list, which must not be changed."""
        return [] if self.context.inputs is None else ids_of(self.context.inputs)

    def with_turn(self, context: Context, reply: Output) -> "Transcript":
        """This transcript and one more turn. `context` ends with that turn's reply."""
        assert context.inputs is not None
        end = len(ids_of(context.inputs))
        turn = Turn(
            start=self.turns[-1].end if self.turns else 0,
            reply_start=end - len(reply.token_ids),
            end=end,
            text=reply.text,
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_reason,
            logprobs=None if reply.logprobs is None else tuple(reply.logprobs),
        )
        return Transcript(context, (*self.turns, turn))

    def sampled_mask(self) -> list[bool]:
        mask: list[bool] = []
        for turn in self.turns:
            mask += [False] * (turn.reply_start - turn.start)
            mask += [True] * (turn.end - turn.reply_start)
        return mask

    def logprobs(self) -> list[float]:
        values: list[float] = []
        for turn in self.turns:
            values += [0.0] * (turn.reply_start - turn.start)
            # 0.0 would claim that the model was certain.
            values += turn.logprobs or [math.nan] * (turn.end - turn.reply_start)
        return values
