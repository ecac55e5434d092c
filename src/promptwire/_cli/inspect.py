"""`promptwire inspect`: what the model will see for a prompt."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from promptwire._cli.inspect_view import draw
from promptwire._cli.options import ModelOptions, preprocessor_options
from promptwire._cli.streams import read_limited, read_standard_input
from promptwire.inputs import DEFAULT_LIMITS, ContextLengthError
from promptwire.inputs._checks import checked_request
from promptwire.inputs._json import decode, is_envelope, open_envelope, parse

if TYPE_CHECKING:
    from promptwire.preprocess import InputPreprocessor
    from promptwire.preprocess._prepare import Side
    from promptwire.preprocess._training import TrainOn

_MEDIA_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("inspect")
@click.argument("file", type=click.File("rb"), required=False)
@click.option("-p", "--prompt", "text", help="The prompt as text; - reads it from standard input.")
@click.option("--chat", is_flag=True, help="Send the text as a user's message.")
@click.option("-s", "--system", metavar="TEXT", help="A system message. Implies --chat.")
@click.option("--image", multiple=True, type=_MEDIA_FILE, help="An image file. Repeatable.")
@click.option("--audio", multiple=True, type=_MEDIA_FILE, help="An audio file. Repeatable.")
@click.option("--video", multiple=True, type=_MEDIA_FILE, help="A video file. Repeatable.")
@click.option("--max-length", type=click.IntRange(1), metavar="N", help="A lower length limit.")
@click.option("--truncate", type=click.Choice(["left", "right"]), help="The side to cut.")
@click.option(
    "--train-on",
    type=click.Choice(["assistant", "last_assistant", "all"]),
    help="Show a chat as a training example, with its loss mask.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--color/--no-color", default=None, help="By default, colour on a terminal.")
@preprocessor_options
def command(
    file: BinaryIO | None,
    text: str | None,
    chat: bool,
    system: str | None,
    max_length: int | None,
    truncate: Side | None,
    train_on: TrainOn | None,
    as_json: bool,
    color: bool | None,
    model: ModelOptions,
    **files: tuple[Path, ...],
) -> None:
    """Show the tokens that the model will see. No weights are loaded.

    FILE holds any prompt as JSON, a list of messages, or an OpenAI request body; - is standard
    input. The exit status is 1 if the prompt does not fit.
    """
    media = {modality: list(paths) for modality, paths in files.items() if paths}
    if file is not None and (text is not None or chat or system is not None or media):
        raise click.UsageError("FILE is a whole prompt, so it cannot go with -p, --chat or media")
    if file is None and text is None and not media:
        raise click.UsageError("give a prompt with -p, or a JSON file")
    prompt = None if file is None else _read_prompt(file)
    if text == "-":
        text = read_standard_input()

    from promptwire._cli.inspect_report import inspect_prompt

    preprocessor = model.preprocessor()
    if file is None:
        prompt = _build_prompt(preprocessor, text or "", media, chat, system)
    report = inspect_prompt(preprocessor, prompt, max_length, truncate, train_on)

    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(json.dumps(report) if as_json else draw(report, colour=color), flush=True)
    for side in (report, report.get("decoder", report)):
        if not side["fits"]:
            raise ContextLengthError(
                f"the prompt has {side['length']} tokens, but the limit is {side['limit']}; "
                "--truncate shows what would be cut"
            )


def _read_prompt(file: BinaryIO) -> object:
    name = str(getattr(file, "name", "<stdin>")).replace("<stdin>", "standard input")
    tree = parse(read_limited(file, name, DEFAULT_LIMITS.max_media_bytes), name)
    prompt: object
    if is_envelope(tree):
        prompt = open_envelope(tree, None, DEFAULT_LIMITS)
    elif isinstance(tree, list) and tree and isinstance(tree[0], dict):
        prompt = {"messages": decode(tree, "messages")}
    elif isinstance(tree, dict) and {"model", "messages"} <= tree.keys():
        prompt = {"data": tree, "data_format": "openai-chat"}
    else:
        prompt = decode(tree)
    # Report a wrong prompt now, not after the tokenizer has loaded.
    return checked_request(prompt, "", DEFAULT_LIMITS)


def _build_prompt(
    preprocessor: InputPreprocessor,
    text: str,
    media: dict[str, list[Path]],
    chat: bool,
    system: str | None,
) -> dict[str, object]:
    from promptwire.preprocess import pipeline_of

    if chat or system is not None:
        parts: list[dict[str, object]] = [
            {"type": modality, "path": path} for modality, paths in media.items() for path in paths
        ]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        first = [] if system is None else [{"role": "system", "content": system}]
        return {"messages": [*first, {"role": "user", "content": content}]}
    if not media:
        return {"prompt": text}
    pipeline = pipeline_of(preprocessor)
    if not pipeline.media.encodes_audio:
        # If the text has no placeholder, put one for each item in front of it.
        spellings = {modality: pipeline.media.spelling(modality) for modality in media}
        if not any(spelling in text for spelling in spellings.values()):
            text = "".join(spellings[m] * len(paths) for m, paths in media.items()) + text
    return {"prompt": text, "multi_modal_data": media}
