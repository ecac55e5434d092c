"""Removes from the template's text after a reply whatever the model has already sampled."""

import itertools
import re

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import ChatTemplate, TurnEnd
from promptwire.preprocess._chat.turns.entry import Reply

_MAX_OVERLAP_IDS = 24
_MAX_OVERLAP_CHARS = 256


def last_control_token(template: ChatTemplate, reply: Reply) -> str | None:
    """The control token that the reply ends with, if it ends with one."""
    return template.controls.texts.get(reply.ids[-1]) if reply.ids else None


def remove_overlap(template: ChatTemplate, reply: Reply, text: str, end: TurnEnd, role: str) -> str:
    """The part of `text` that the model has not sampled.

    Args:
        template: The chat's template.
        reply: The sampled reply.
        text: What the template puts after the reply's content.
        end: How the template ends this kind of turn.
        role: The role of the next message.

    Raises:
        InputError: The reply's end token never comes before a message of this role.
    """
    last = last_control_token(template, reply)
    if last and text.startswith(last):
        return text[len(last) :]
    overlap = _overlap_length(template, reply, text)
    if overlap or last is None or last in template.end_tokens.inner_tokens:
        return text[overlap:]

    # The model may skip a space or an inner closing token, or end as in a chat's last turn.
    closing = end.closing_tokens
    expected = closing[0] if last == end.last_turn_token and closing else last
    for match in itertools.islice(template.controls.pattern.finditer(text), max(len(closing), 1)):
        is_adjacent = not text[: match.start()].strip()
        if match[0] == expected and (is_adjacent or expected in closing):
            return text[match.end() :]
    if last in template.end_tokens.stop_tokens and last != end.last_turn_token:
        is_answer = last in template.end_tokens.answer.stop_tokens
        wanted = "a user message" if is_answer else "the result of its tool call"
        raise InputError(
            f"the model ended its turn with {last}, which this chat template never puts before "
            f"a {role} message; send {wanted}, or go on from a fork made before this reply"
        )
    return text


def _overlap_length(template: ChatTemplate, reply: Reply, text: str) -> int:
    """The length of the longest prefix of `text` that the reply ends with."""
    controls, tail = template.controls, ""
    last_ids = reply.ids[-_MAX_OVERLAP_IDS:]
    for is_control, run in itertools.groupby(last_ids, controls.texts.__contains__):
        if is_control:
            tail += "".join(controls.texts[token] for token in run)
        else:
            # A closing token that the model spelt out of other tokens does not close the turn.
            spelt = template.tokenizer.decode(run, skip_special_tokens=False)
            tail += controls.pattern.sub("\ufffd", spelt)

    # Only whole words and tokens count: a reply that ends with "<" has not begun "</assistant>".
    head = text[:_MAX_OVERLAP_CHARS]
    ends = [m.end() for m in re.finditer(rf"{controls.pattern.pattern}|\s|\S(?=\s)", head)]
    return max((end for end in ends if tail.endswith(head[:end]) and head[:end].strip()), default=0)
