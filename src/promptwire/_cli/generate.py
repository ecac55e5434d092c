"""`promptwire generate`: one prompt in, its reply out as it comes."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing

import click

from promptwire._cli.options import ModelOptions, SamplingOptions, model_options, sampling_options
from promptwire._cli.standard_input import read_standard_input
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
        text = _piped_prompt()
    prompt: Prompt = {"messages": [{"role": "user", "content": text}]} if chat else text
    validate_prompt(prompt)
    with tracing(save=traced) as trace, model.bridge() as bridge:
        trace.step_done("load", model=model.name, engine=bridge.capabilities.name)
        params = sampling.params(bridge.capabilities, model.profile)
        with closing(bridge.generate(prompt, params)) as deltas:
            _write(_in_order(_timed(deltas, trace)))


def _piped_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("give a prompt with -p, or pipe one to standard input")
    text = read_standard_input()
    if not text:
        raise click.UsageError("standard input is empty; give a prompt there, or with -p")
    return text


def _timed(deltas: Iterable[Delta], trace: Trace) -> Iterator[Delta]:
    for count, delta in enumerate(deltas):
        trace.step_done("token" if count else "first token", token_ids=delta.token_ids)
        yield delta


def _in_order(deltas: Iterable[Delta]) -> Iterator[str]:
    """The first reply as it comes. A profile may ask for more, which follow on new lines."""
    later: dict[int, list[str]] = {}
    for delta in deltas:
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
        # An error, or the shell's prompt, starts on a line of its own.
        if last and not last.endswith("\n"):
            print(flush=True)
