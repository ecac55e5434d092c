"""The flags that set sampling parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from promptwire._cli.streams import report
from promptwire._config import Callback, add_group
from promptwire.inputs import InputError, SamplingParams, UnsupportedError
from promptwire.inputs._values import check_int

if TYPE_CHECKING:
    from promptwire.engine_bridge import Capabilities
    from promptwire.profiles import ModelProfile

_WINDOW = "repeat_last_n"
_OPTIONAL_DEFAULTS = frozenset({"repetition_penalty", "seed"})

# The keys are fields of SamplingParams, except repeat_last_n, which goes in `extra_args`.
_FLAGS: dict[str, tuple[list[str], type, str]] = {
    "max_tokens": (["-n", "--max-tokens"], int, "The most tokens to generate."),
    "temperature": (["-t", "--temperature"], float, "0 always takes the likeliest token."),
    "top_p": (["--top-p"], float, "Sample from the likeliest tokens that add up to this."),
    "top_k": (["--top-k"], int, "Sample from this many of the likeliest tokens."),
    "seed": (["--seed"], int, "The same seed gives the same reply."),
    "repetition_penalty": (["--repeat-penalty"], float, "Penalise repeats; 1 is off."),
    _WINDOW: (["--repeat-last-n"], int, "How many tokens back the repeat penalty looks."),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The sampling flags that the user gave, and the command's defaults for the others."""

    given: Mapping[str, object]
    defaults: Mapping[str, object]

    def params(
        self, capabilities: Capabilities | None = None, profile: ModelProfile | None = None
    ) -> SamplingParams:
        """Apply the flags to the profile's defaults, or to the command's if there is no profile.

        If `capabilities` show that the engine lacks a seed, the repeat penalty or its window, the
        command's default for it is dropped with a note. A value that the user gave is refused.
        """
        base = SamplingParams() if profile is None else profile.sampling_params()
        values: dict[str, Any] = {**(self.defaults if profile is None else {}), **self.given}
        if capabilities is not None:
            for name in sorted(
                (values.keys() - self.given.keys()) & _OPTIONAL_DEFAULTS - capabilities.parameters
            ):
                report(f"note: the {capabilities.name} engine has no {name}, so it is left out")
                del values[name]
        window = values.pop(_WINDOW, None)
        if base.temperature == 0 and values.keys() & {"top_p", "top_k"}:
            values.setdefault("temperature", 1.0)
        if values.get("max_tokens", base.min_tokens) < base.min_tokens:
            values["min_tokens"] = values["max_tokens"]
        params = base.replace(**values)
        if window is None:
            return params
        problem = None
        if capabilities is not None and _WINDOW not in capabilities.extra_args:
            problem = f"the {capabilities.name} engine has no window for the repeat penalty"
        if problem and _WINDOW in self.given:
            raise UnsupportedError(f"{problem}; drop --repeat-last-n, or use --engine transformers")
        if params.repetition_penalty == 1:
            return params
        if problem:
            report(f"note: {problem}, so it counts every token, not the last {window}")
            return params
        return params.replace(extra_args={**params.extra_args, _WINDOW: window})


def sampling_options(**defaults: float) -> Callable[[Callback], Callback]:
    """Add the sampling flags. The command gets `sampling: SamplingOptions`.

    `defaults` are named as in `SamplingParams`, and `repeat_last_n`.
    """

    def build(stop: tuple[str, ...], **values: object) -> SamplingOptions:
        given = {name: value for name, value in values.items() if value is not None}
        if stop:
            given["stop"] = stop
        # Report a wrong value now, not after the model has loaded.
        for name, value in given.items():
            _check(name, value)
        return SamplingOptions(given=given, defaults=defaults)

    options = [
        click.Option(
            [*flags, name],
            type=kind,
            metavar="N" if kind is int else "X",
            help=f"{text}  [default: {defaults[name]}]" if name in defaults else text,
        )
        for name, (flags, kind, text) in _FLAGS.items()
    ]
    stop = click.Option(["--stop"], multiple=True, help="End the reply at this text. Repeatable.")
    return lambda command: add_group(command, "sampling", [*options, stop], build)


def _check(name: str, value: Any) -> None:
    try:
        if name == _WINDOW:
            check_int(value, name)
        else:
            SamplingParams(**{name: value})
    except InputError as error:
        flag = _FLAGS[name][0][-1] if name in _FLAGS else f"--{name}"
        raise click.UsageError(str(error).replace(name, flag, 1)) from None
