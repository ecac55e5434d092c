"""The message that each token of a rendered chat comes from."""

from collections.abc import Collection

from promptwire.preprocess._chat.render import Chunk
from promptwire.preprocess._training.spans.anchors import Span, find_anchors, media_spans
from promptwire.preprocess._training.spans.replies import find_replies
from promptwire.preprocess._training.spans.tokens import TokenLocator


def chat_spans(
    chunk: Chunk, text: str, ids: list[int], placeholders: Collection[str]
) -> list[Span]:
    """The spans of `ids` that belong to messages, in order and without overlap.

    Args:
        chunk: The chat.
        text: Its masked text.
        ids: The ids of that text.
        placeholders: The text of each media placeholder.

    Raises:
        InputError: The spans cannot be proved for this template and chat.
    """
    media = media_spans(chunk, text, placeholders)
    anchors, printed, unmarked = find_anchors(chunk, text, media)
    replies = find_replies(chunk, text, anchors, unmarked)
    locate, messages = TokenLocator(chunk, text, ids).locate, chunk.messages
    spans: list[Span] = []
    done = 0
    for start, stop, index in sorted(printed + replies):
        if start >= stop:
            continue
        (first, _), (last, is_split) = locate(start), locate(stop)
        last += is_split
        # A token that joins a reply to another message's text goes to that message.
        if first < done and messages[index]["role"] != "assistant":
            earlier_first, _, earlier = spans.pop()
            done = max(first, earlier_first)
            spans.append((earlier_first, done, earlier))
        if first < done:
            first = done
        if first < last:
            spans.append((first, last, index))
            done = last
    return spans
