"""What a config asks for, in our own terms, whichever of the tool's modules it was written for."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from promptwire.inputs import SamplingParams


class EngineSetting(NamedTuple):
    """A setting of how the model is run, as each engine spells it."""

    place: str
    options: dict[str, dict[str, Any]]
    """The `engine_options` that it becomes, by the engine's name."""
    changes_replies: bool = False
    """An engine that lacks it is refused. Otherwise that is only reported."""


@dataclass(kw_only=True)
class ModelSettings:
    """The model's section and the generation section."""

    model: str | None
    model_place: str
    params: SamplingParams
    tokenizer: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    device: str | None = None
    max_model_len: int | None = None
    max_model_len_place: str | None = None
    """Where the file states `max_model_len`, if it does."""
    most_tokens: int | None = None
    """A cap on each dataset's `output_length`."""
    fixed_tokens: int | None = None
    """Stands in for each dataset's `output_length`."""
    engine_settings: list[EngineSetting] = field(default_factory=list)
    unused: dict[str, list[str]] = field(default_factory=dict)
    """The settings that do not apply, by the reason why."""

    def set_aside(self, reason: str, *places: str) -> None:
        if places:
            self.unused.setdefault(reason, []).extend(places)


NO_EFFECT = "they change no reply here"
