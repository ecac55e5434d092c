"""A report on a prompt, drawn for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from promptwire._terminal import printable

# Pale backgrounds of the 256-colour palette, on which black reads in a light or a dark terminal.
_BACKGROUNDS = (153, 157, 229, 224)
_CUT_SHOWN = 60
# The marks of the view itself, so that a prompt that holds one cannot pass for control tokens.
_ESCAPES = {ord(mark): f"\\u{ord(mark):04x}" for mark in "⟦⟧│↵"} | {9: "\\t"}


def draw(report: Mapping[str, Any], *, colour: bool) -> str:
    if "decoder" not in report:
        return _draw_side(report, colour)
    encoder, decoder = _draw_side(report, colour), _draw_side(report["decoder"], colour)
    return f"Encoder:\n{encoder}\n\nDecoder:\n{decoder}"


def _draw_side(side: Mapping[str, Any], colour: bool) -> str:
    pieces = list(_pieces(side))
    text = "".join(pieces) if colour else "│".join(map(click.unstyle, pieces)).replace("\n│", "\n")
    summary = f"{side['length']:,} of {side['limit']:,} tokens"
    if side["truncated_tokens"]:
        summary += f"; truncation cut {side['truncated_tokens']:,}"
    if not side["fits"]:
        summary += f": {side['length'] - side['limit']:,} too many"
    if colour:
        summary = click.style(summary, fg=None if side["fits"] else "red", bold=True)
    return text.removesuffix("\n") + "\n\n" + summary


def _pieces(side: Mapping[str, Any]) -> Iterator[str]:
    tokens = side["tokens"]
    media = {span["offset"]: span for span in side["media"]}
    cuts = {cut["offset"]: cut for cut in side["cut"]}
    position = count = 0
    while True:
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
            stop = (
                i
                for i in range(position + 1, len(tokens))
                if tokens[i]["kind"] != "embedding" or i in cuts
            )
            length = next(stop, len(tokens)) - position
            yield click.style(f"⟦{length:,} embedding rows⟧", fg="white", bg="blue", bold=True)
        elif token["kind"] == "control":
            yield _styled(f"⟦{_shown(token['text'].strip(' '))}⟧", fg="magenta", bold=True)
        elif token["text"]:
            count += 1
            yield _styled(_shown(token["text"]), fg=16, bg=_BACKGROUNDS[count % len(_BACKGROUNDS)])
        position += length


def _cut(cut: Mapping[str, Any]) -> str:
    text = cut["text"]
    if len(text) > 2 * _CUT_SHOWN:
        text = f"{text[:_CUT_SHOWN]} … {text[-_CUT_SHOWN:]}"
    shown = _shown(text).replace("\n", "")
    return click.style(f"⟦cut {cut['length']:,} tokens: {shown}⟧", fg="red")


def _shown(text: str) -> str:
    return printable(text.translate(_ESCAPES)).replace("\n", "↵\n")


def _styled(text: str, **style: Any) -> str:
    # A background that ran over a line's end would paint the rest of the line.
    return "\n".join(click.style(line, **style) if line else "" for line in text.split("\n"))
