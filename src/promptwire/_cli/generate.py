"""`promptwire generate`: stream the reply to one prompt."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing

import click

from promptwire._cli.options import ModelOptions, SamplingOptions, model_options, sampling_options
from promptwire._cli.streams import read_standard_input
from promptwire._cli.trace import Trace, tracing
from promptwire._terminal import printable
from promptwire.engine_bridge import Delta
from promptwire.inputs import Prompt, validate_prompt


@click.command("generate")
@click.option("-p", "--prompt", "text", help="The prompt. Without it, standard input is read.")
@click.option("--chat", is_flag=True, help="Send it as a user's message, by the chat template.")
@model_options
@sampling_options(
    max_tokens=100, temperature=0.8, seed=299792458, repetition_penalty=1.1, repeat_last_n=64
)
@click.option("--tracing", "traced", is_flag=True, help="Write a timeline to trace-TIME.json.")
def command(
    text: str | None, chat: bool, model: ModelOptions, sampling: SamplingOptions, traced: bool
) -> None:
    """Continue a prompt, and stream the reply to standard output."""
    if text is None or text == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise click.UsageError("give a prompt with -p, or pipe one to standard input")
        if not (text := read_standard_input()):
            raise click.UsageError("standard input is empty; give a prompt there, or with -p")
    prompt: Prompt = {"messages": [{"role": "user", "content": text}]} if chat else text
    validate_prompt(prompt)
    with tracing(save=traced) as trace, model.bridge() as bridge:
        trace.step_done("load", model=model.name, engine=bridge.capabilities.name)
        params = sampling.params(bridge.capabilities, model.profile)
        with closing(bridge.generate(prompt, params)) as deltas:
            _write(_texts_in_order(deltas, trace))


def _texts_in_order(deltas: Iterable[Delta], trace: Trace) -> Iterator[str]:
    """Stream the first reply. If a profile asks for several, the others follow on new lines."""
    later: dict[int, list[str]] = {}
    for count, delta in enumerate(deltas):
        trace.step_done("token" if count else "first token", token_ids=delta.token_ids)
        if delta.index == 0:
            yield delta.text
        else:
            later.setdefault(delta.index, []).append(delta.text)
    for index in sorted(later):
        yield "\n" + "".join(later[index])


def _write(pieces: Iterable[str]) -> None:
    on_terminal = sys.stdout.isatty()
    last = ""
    try:
        for last in filter(None, pieces):
            print(printable(last) if on_terminal else last, end="", flush=True)
    finally:
        # End the line, so that an error or the shell's prompt starts on a new one.
        if last and not last.endswith("\n"):
            print(flush=True)
