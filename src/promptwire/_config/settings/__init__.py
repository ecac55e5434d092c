"""Settings files, and the types of their values. This package needs pydantic and PyYAML."""

from promptwire._config.settings.files import parse_settings, read_settings
from promptwire._config.settings.generation import (
    SAMPLING_FIELDS,
    Generation,
    to_generation_config,
    to_sampling_params,
)
from promptwire._config.settings.number_types import (
    Count,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Probability,
)

__all__ = [
    "SAMPLING_FIELDS",
    "Count",
    "Generation",
    "NonNegative",
    "Number",
    "Positive",
    "PositiveCount",
    "Probability",
    "parse_settings",
    "read_settings",
    "to_generation_config",
    "to_sampling_params",
]
