"""Where the template's text takes over from what the model sampled."""

import itertools
import re

from promptwire.inputs import InputError
from promptwire.preprocess._chat.dialect import Dialect
from promptwire.preprocess._chat.endings import Ending
from promptwire.preprocess._chat.state import Reply

_TAIL_IDS = 24
_SEAM_CHARS = 256


def last_control(dialect: Dialect, reply: Reply) -> str | None:
    """The control token that the reply ends with, if it ends with one."""
    return dialect.controls.texts.get(reply.ids[-1]) if reply.ids else None


def remainder(dialect: Dialect, reply: Reply, after: str, ending: Ending, role: str) -> str:
    """`after`, the template's text after a reply, less what the model wrote of it itself.

    `role` is that of the next message.
    """
    last = last_control(dialect, reply)
    if last and after.startswith(last):
        return after[len(last) :]
    if overlap := _overlap(dialect, reply, after):
        return after[overlap:]
    if last is None:
        return after

    # The model may skip a space or an inner closer, or end with the token of a chat's last turn.
    stands_for = ending.closers[0] if last == ending.final and ending.closers else last
    tokens = dialect.controls.pattern.finditer(after)
    for match in itertools.islice(tokens, max(len(ending.closers), 1)):
        is_adjacent = not after[: match.start()].strip()
        if match[0] == stands_for and (is_adjacent or stands_for in ending.closers):
            return after[match.end() :]
    if last in dialect.endings.stops and last != ending.final:
        raise InputError(
            f"the model ended its turn with {last}, which this chat template never puts before "
            f"a {role} message; send "
            + (
                "the result of its tool call"
                if last not in dialect.endings.answer.stops
                else "a user message"
            )
            + ", or go on from a fork made before this reply"
        )
    return after


def _overlap(dialect: Dialect, reply: Reply, after: str) -> int:
    """The length of the longest start of `after` that the reply ends with."""
    controls = dialect.controls
    tail = ""
    for is_control, run in itertools.groupby(reply.ids[-_TAIL_IDS:], controls.texts.__contains__):
        if is_control:
            tail += "".join(controls.texts[token] for token in run)
        else:
            # A closer that the model spelt out of other tokens has closed nothing.
            text = dialect.tokenizer.decode(run, skip_special_tokens=False)
            tail += controls.pattern.sub("\ufffd", text)

    # Only whole words and tokens count: a reply that ends with "<" has not begun "</assistant>".
    head = after[:_SEAM_CHARS]
    ends = [m.end() for m in re.finditer(rf"{controls.pattern.pattern}|\s|\S(?=\s)", head)]
    for end in reversed(ends):
        if tail.endswith(head[:end]) and head[:end].strip():
            return end
    return 0
