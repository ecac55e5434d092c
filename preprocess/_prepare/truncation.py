"""How many tokens a prompt may have, and which stay when it has more."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from promptwire.inputs import ContextLengthError, InputError
from promptwire.inputs._values import check_int, describe

Side: TypeAlias = Literal["left", "right"]


class Budget(NamedTuple):
    """At most `limit` tokens, of which a session's context has `used`."""

    limit: int
    side: Side | None
    """The side to cut. With `None`, a longer prompt is refused."""
    source: str = "this model's limit"
    used: int = 0

    @property
    def room(self) -> int:
        return self.limit - self.used

    def exceeded(self, length: int, path: str, advice: str = "") -> ContextLengthError:
        total = self.used + length
        size = f"has {length} tokens"
        if self.used:
            size += f", which with the session's {self.used} makes {total}"
        advice = advice or 'shorten it, or pass truncate="left" or "right"'
        return ContextLengthError(
            f"{path or 'the prompt'} {size}, but {self.source} is {self.limit}; {advice}",
            total,
            self.limit,
        )

    def kept(self, length: int, path: str, leading: int = 0, trailing: int = 0) -> list[range]:
        """The positions that stay of a prompt that is too long, its first and last among them."""
        if self.side is None:
            raise self.exceeded(length, path)
        body = self.room - leading - trailing
        if body < 1:
            beside = f" beside its {leading + trailing} special ones" if leading + trailing else ""
            raise self.exceeded(length, path, f"that leaves no room for a token{beside}")
        if self.side == "left":
            spans = range(leading), range(length - trailing - body, length)
        else:
            spans = range(leading + body), range(length - trailing, length)
        return [span for span in spans if span]


def budget_for(limit: int, max_length: object, truncate: object, used: int = 0) -> Budget:
    """Check a caller's options, and give the tighter of `max_length` and what `limit` leaves."""
    side: Side | None = None
    if truncate is not None:
        if not isinstance(truncate, str) or truncate not in ("left", "right"):
            raise InputError(
                f'truncate is the side to cut, "left" or "right", not {describe(truncate)}'
            )
        side = "left" if truncate == "left" else "right"
    if max_length is not None:
        length = check_int(max_length, "max_length", 1)
        if length < limit - used:
            return Budget(length, side, "max_length")
    return Budget(limit, side, used=used)


def take(values: Sequence[int], spans: list[range]) -> list[int]:
    taken: list[int] = []
    for span in spans:
        taken += values[span.start : span.stop]
    return taken
