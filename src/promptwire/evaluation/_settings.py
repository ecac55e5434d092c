"""The settings of a config in promptwire's terms, the same for all three kinds of config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from promptwire.inputs import SamplingParams


class EngineSetting(NamedTuple):
    """A setting of the config that becomes `engine_options`, which differ by engine."""

    key: str
    options: Mapping[str, Mapping[str, object]]
    """The `engine_options` that it becomes, by the engine's name."""
    changes_replies: bool = False
    """If true, it is an error that an engine lacks the setting. If false, the user gets a note."""
    is_given: bool = True
    """False for a default of the tool, which is not reported where it cannot apply."""


@dataclass(kw_only=True)
class ModelSettings:
    """The model, engine and generation settings. A `key` is a setting's dotted name."""

    model: str | None
    model_key: str
    params: SamplingParams
    tokenizer: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    device: str | None = None
    max_model_len: int | None = None
    max_model_len_key: str | None = None
    """The setting that gave `max_model_len`, or `None` if it is the default."""
    max_tokens_cap: int | None = None
    """A cap on each dataset's `output_length`."""
    max_tokens_override: int | None = None
    """Replaces each dataset's `output_length`."""
    engine_settings: list[EngineSetting] = field(default_factory=list)
    unused: dict[str, list[str]] = field(default_factory=dict)
    """The keys of the settings that are not applied, grouped by the reason."""

    def mark_unused(self, reason: str, *keys: str) -> None:
        if keys:
            self.unused.setdefault(reason, []).extend(keys)


NO_EFFECT = "they change no reply here"
