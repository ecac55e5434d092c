"""Chat prompts: rendering, and dropping the oldest turns of a chat that is too long."""

from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from promptwire.inputs import DecoderOnlyInputs, ids_of
from promptwire.inputs._checks import CheckedChat
from promptwire.preprocess._prepare.chat_embeddings import chat_embeddings, mix_embeddings
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.text_or_ids import build_inputs, check_tokenized, empty_error
from promptwire.preprocess._prepare.truncation import Budget

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState


class SessionPosition(NamedTuple):
    """The point in a session where a new chunk is appended."""

    chat_state: "ChatState | None"
    is_empty: bool
    """Whether the session has no ids yet."""
    generate: bool
    """Whether a reply is generated after the chunk."""


class PreparedSequence(NamedTuple):
    """The inputs of one sequence. The other fields are set only for a chat."""

    inputs: DecoderOnlyInputs
    chat: CheckedChat | None = None
    """The chat that was rendered, after truncation."""
    chat_state: "ChatState | None" = None
    """A session's state after the chat."""


def prepare_chat(
    parts: ModelParts,
    chat: CheckedChat,
    budget: Budget,
    path: str,
    with_tensors: bool,
    session: SessionPosition | None = None,
) -> PreparedSequence:
    """Render a whole chat, or a session's new messages. Truncation drops the oldest turns."""

    def render(candidate: CheckedChat, with_tensors: bool) -> PreparedSequence:
        if session is None:
            prompt, state = parts.chat.render(candidate, path), None
        else:
            prompt, state = parts.chat.extend(
                session.chat_state, candidate, generate=session.generate, first=session.is_empty
            )
        ids = prompt["prompt_token_ids"]
        check_tokenized(parts, ids, path)
        if embeddings := chat_embeddings(parts, candidate, path):
            mixed = mix_embeddings(prompt, embeddings, path, budget.room)
            return PreparedSequence(mixed, candidate, state)
        inputs = build_inputs(parts, prompt, ids, path, with_tensors, budget.room)
        return PreparedSequence(inputs, candidate, state)

    def length_without(turns: int) -> int:
        return len(ids_of(render(parts.chat.drop_oldest_turns(chat, turns), False).inputs))

    # With truncation, media tensors are computed only once it is known which turns stay.
    whole = render(chat, with_tensors and budget.side is None)
    length = len(ids_of(whole.inputs))
    # Later in a session a chunk may be empty, since a template can write messages a turn late.
    if not length and (session is None or session.is_empty):
        raise empty_error(path)
    if length <= budget.room:
        lacks_tensors = whole.inputs["type"] == "multimodal" and "mm_kwargs" not in whole.inputs
        return render(chat, True) if with_tensors and lacks_tensors else whole
    if budget.side is None:
        raise budget.exceeded(length, path, 'pass truncate="left" to drop its oldest turns')

    most = parts.chat.count_droppable_turns(chat)
    shortest = length_without(most) if most else length
    if shortest > budget.room:
        raise budget.exceeded(
            shortest, path, "that is its system message and last turn alone, which are never cut"
        )
    turns = _fewest_to_drop(most, lambda count: length_without(count) <= budget.room)
    truncated = render(parts.chat.drop_oldest_turns(chat, turns), with_tensors)
    if not (kept := len(ids_of(truncated.inputs))):
        raise budget.exceeded(length, path, "without its oldest turns it has no tokens")
    truncated.inputs["truncated_tokens"] = length - kept
    return truncated


def _fewest_to_drop(most: int, fits: Callable[[int], bool]) -> int:
    """The smallest count of dropped turns that fits, given that `most` does and 0 does not.

    This is an exponential search from the end, so its cost depends on the length of the turns that
    stay, and not of those that are dropped.
    """
    good, step = most, 1
    while good - step >= 1 and fits(good - step):
        good, step = good - step, step * 2
    return bisect_left(range(good), True, lo=max(good - step + 1, 1), key=fits)
