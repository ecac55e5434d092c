"""The message that each token of a session comes from.

Replies are found by their ids. The other messages are found by their text, between the replies.
Nothing here decides what is trained on: the session has recorded that.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from promptwire.inputs import EMBEDDING_ID, DecoderOnlyInputs, ids_of
from promptwire.preprocess._chat import Entry
from promptwire.preprocess._chat.render import MODALITIES, Message
from promptwire.preprocess._prepare import Pipeline
from promptwire.preprocess._tokenize import Detokenizer
from promptwire.preprocess._training.spans.anchors import Span

_PROMPT_IDS = 4


def session_spans(
    pipeline: Pipeline, inputs: DecoderOnlyInputs, entries: Sequence[Entry], mask: Sequence[bool]
) -> Iterator[Span]:
    """The spans of a session's ids that belong to its entries. `mask` tells the sampled ids."""
    ids = ids_of(inputs)
    ranges = inputs["mm_placeholders"].values() if inputs["type"] == "multimodal" else []
    media = sorted((offset, offset + length) for spans in ranges for offset, length in spans)
    start, first = 0, 0
    for reply in [*_reply_spans(pipeline, ids, entries, mask), (len(ids), len(ids), len(entries))]:
        stop, next_start, last = reply
        messages = {
            i: message
            for i, entry in enumerate(entries[first : last + 1], first)
            if (message := entry.reply.continued if entry.reply else entry.message)
        }
        for text_start, text_stop, index in _text_spans(pipeline, ids[start:stop], messages):
            yield start + text_start, start + text_stop, index
        yield from _media_spans([span for span in media if start <= span[0] < stop], messages)
        yield reply
        start, first = next_start, last + 1


def _reply_spans(
    pipeline: Pipeline, ids: list[int], entries: Sequence[Entry], mask: Sequence[bool]
) -> list[Span]:
    """This goes backwards, since the replies that a new segment took over are off the mask."""
    text, sampled = _as_text(ids), bytes(map(bool, mask))
    spans, stop = [], len(ids)
    for index, entry in reversed(list(enumerate(entries))):
        if entry.reply is None or not entry.reply.ids:
            continue
        wanted, latest = _as_text(entry.reply.ids), sampled.rfind(1, 0, stop)
        # Another message may have the same ids, so a place that was sampled comes first.
        start = text.rfind(
            wanted, max(latest + 1 - len(wanted), 0), min(latest + len(wanted), stop)
        )
        if start < 0:
            start = last = text.rfind(wanted, 0, stop)
            while start >= 0 and not _follows(pipeline, ids, start, entry.reply.prefix):
                start = text.rfind(wanted, 0, start + len(wanted) - 1)
            start = last if start < 0 else start
        if start >= 0:
            spans.append((start, start + len(wanted), index))
        elif latest >= 0:
            # The reply holds media, whose placeholders are expanded in `ids`.
            start = sampled.rfind(0, 0, latest) + 1
            spans.append((start, latest + 1, index))
        stop = stop if start < 0 else start
    return spans[::-1]


def _follows(pipeline: Pipeline, ids: list[int], position: int, prompt: str) -> bool:
    """Whether the last few ids before a position end a reply's prompt."""
    before = ids[max(position - _PROMPT_IDS, 0) : position]
    return prompt.endswith(pipeline.tokenizer.decode(before, skip_special_tokens=False))


def _as_text(ids: Sequence[int]) -> str:
    """A character for each id, since only strings have a fast search."""
    return "".join([chr(token - EMBEDDING_ID) for token in ids])


def _text_spans(pipeline: Pipeline, ids: list[int], messages: Mapping[int, Message]) -> list[Span]:
    """The spans of the texts of consecutive messages, in the ids that hold them."""
    detokenizer = Detokenizer(pipeline.tokenizer, [], skip_special_tokens=False)
    pieces = ["" if token == EMBEDDING_ID else detokenizer.add(token) for token in ids]
    text, offsets = "".join(pieces), [0, *accumulate(map(len, pieces))]
    spans, cursor = [], 0
    for index, message in messages.items():
        for piece in _texts_of(message):
            if found := _find(text, piece, cursor):
                start, cursor = found
                # Only the last id of a character has its text, so several ids may start together.
                first = bisect_left(offsets, offsets[bisect_right(offsets, start) - 1])
                last = bisect_left(offsets, cursor)
                spans.append((first, last, index))
    return spans


def _texts_of(message: Message) -> list[str]:
    content = message.get("content")
    texts: list[object] = [message.get("reasoning_content")]
    texts += [part.get("text") for part in content] if isinstance(content, list) else [content]
    return [text.strip() for text in texts if isinstance(text, str) and text.strip()]


def _find(text: str, piece: str, cursor: int) -> tuple[int, int] | None:
    """Where a message's text is printed, as it is or as a JSON string."""
    for printed in (piece, json.dumps(piece, ensure_ascii=False)[1:-1]):
        first = start = text.find(printed, cursor)
        # A short text, such as "a", also occurs inside the template's own words.
        while start >= 0 and not _ends_message(text, start, start + len(printed)):
            start = text.find(printed, start + 1)
        if first >= 0:
            start = max(start, first)
            return start, start + len(printed)
    return None


def _ends_message(text: str, start: int, stop: int) -> bool:
    """Whether a stretch starts a word, and no other word follows it directly."""
    return not (text[start - 1 : start].isalnum() or text[stop : stop + 8].lstrip()[:1].isalnum())


def _media_spans(ranges: list[tuple[int, int]], messages: Mapping[int, Message]) -> list[Span]:
    owners = [
        index
        for index, message in messages.items()
        if isinstance(content := message.get("content"), list)
        for part in content
        if part["type"] in MODALITIES
    ]
    if len(set(owners)) == 1:
        # A video that the model takes as images has a range for each frame.
        owners = owners[:1] * len(ranges)
    pairs = zip(ranges, owners, strict=True) if len(owners) == len(ranges) else ()
    return [(start, stop, index) for (start, stop), index in pairs]
