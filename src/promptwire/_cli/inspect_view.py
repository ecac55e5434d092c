"""The report of `promptwire inspect`: its JSON form, and how it is drawn in a terminal."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

import click

from promptwire._terminal import printable

# Pale backgrounds of the 256-colour palette, on which black text is legible in any terminal.
_BACKGROUNDS = (153, 157, 229, 224)
_CUT_SHOWN = 60
# Escape the view's own markers, so that a prompt's text cannot imitate a control token.
_ESCAPES = {ord(mark): f"\\u{ord(mark):04x}" for mark in "⟦⟧│↵"} | {9: "\\t"}


class Token(TypedDict):
    id: int
    text: str
    kind: str
    loss_mask: NotRequired[bool]
    message_index: NotRequired[int]


class MediaSpan(TypedDict):
    modality: str
    item: int
    offset: int
    length: int


class Cut(TypedDict):
    offset: int
    length: int
    text: str


class SideReport(TypedDict):
    """The report on a prompt, or on the encoder's or the decoder's side of one."""

    length: int
    limit: int
    fits: bool
    truncated_tokens: int
    cut: list[Cut]
    media: list[MediaSpan]
    tokens: list[Token]


class Report(SideReport):
    version: int
    model: str
    decoder: NotRequired[SideReport]


def draw(report: Report, *, colour: bool) -> str:
    if "decoder" not in report:
        return _draw_side(report, colour)
    encoder, decoder = _draw_side(report, colour), _draw_side(report["decoder"], colour)
    return f"Encoder:\n{encoder}\n\nDecoder:\n{decoder}"


def _draw_side(side: SideReport, colour: bool) -> str:
    pieces = list(_pieces(side))
    text = "".join(pieces) if colour else "│".join(map(click.unstyle, pieces)).replace("\n│", "\n")
    summary = f"{side['length']:,} of {side['limit']:,} tokens"
    if mask := [token["loss_mask"] for token in side["tokens"] if "loss_mask" in token]:
        summary += f"; {sum(mask):,} trained on"
    if side["truncated_tokens"]:
        summary += f"; truncation cut {side['truncated_tokens']:,}"
    if not side["fits"]:
        summary += f": {side['length'] - side['limit']:,} too many"
    if colour:
        summary = click.style(summary, fg=None if side["fits"] else "red", bold=True)
    return text.removesuffix("\n") + "\n\n" + summary


def _pieces(side: SideReport) -> Iterator[str]:
    tokens = side["tokens"]
    media = {span["offset"]: span for span in side["media"]}
    cuts = {cut["offset"]: cut for cut in side["cut"]}
    position = count = 0
    was_trained = False
    while True:
        is_trained = position < len(tokens) and tokens[position].get("loss_mask", False)
        if is_trained != was_trained:
            label = "⟦train⟧" if is_trained else "⟦/train⟧"
            yield click.style(label, fg="white", bg="green", bold=True)
        was_trained = is_trained
        if position in cuts:
            yield _cut(cuts[position])
        if position == len(tokens):
            return
        token, length = tokens[position], 1
        if position in media:
            span = media[position]
            length = span["length"]
            label = f"⟦{span['modality']} {span['item']}: {length:,} tokens⟧"
            yield click.style(label, fg="white", bg="blue", bold=True)
        elif token["kind"] == "embedding":
            later = range(position + 1, len(tokens))
            stop = (i for i in later if tokens[i]["kind"] != "embedding" or i in cuts)
            length = next(stop, len(tokens)) - position
            yield click.style(f"⟦{length:,} embedding rows⟧", fg="white", bg="blue", bold=True)
        elif token["kind"] == "control":
            yield _styled(f"⟦{_shown(token['text'].strip(' '))}⟧", fg="magenta", bold=True)
        elif token["text"]:
            count += 1
            yield _styled(_shown(token["text"]), fg=16, bg=_BACKGROUNDS[count % len(_BACKGROUNDS)])
        position += length


def _cut(cut: Cut) -> str:
    text = cut["text"]
    if len(text) > 2 * _CUT_SHOWN:
        text = f"{text[:_CUT_SHOWN]} … {text[-_CUT_SHOWN:]}"
    shown = _shown(text).replace("\n", "")
    return click.style(f"⟦cut {cut['length']:,} tokens: {shown}⟧", fg="red")


def _shown(text: str) -> str:
    return printable(text.translate(_ESCAPES)).replace("\n", "↵\n")


def _styled(text: str, fg: int | str, bg: int | None = None, bold: bool | None = None) -> str:
    # Style each line alone: a background that spans a newline would fill the rest of the line.
    return "\n".join(line and click.style(line, fg, bg, bold) for line in text.split("\n"))
