"""What an engine is opened with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from promptwire.engine_bridge._protocol import LogprobsMode

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from promptwire.preprocess import InputPreprocessor


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    """The model and the options that a bridge opens an engine with."""

    preprocessor: "InputPreprocessor"
    """The bridge's preprocessor. Its `model` has the name, revision, config and limits."""
    loaded_model: "PreTrainedModel | None" = None
    """The caller's own model, which is used in place and left as it was."""
    dtype: str = "auto"
    """`auto`, `float32`, `float16` or `bfloat16`."""
    device: str | None = None
    """A torch device's name, or `None` to let the engine choose."""
    logprobs_mode: LogprobsMode = "raw"
    """The mode that the caller wants. The engine's `Capabilities` say which it gives."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The caller's `engine_options`. Each is applied, or refused by name. They may hold keys."""
    urls: tuple[str, ...] = field(default=(), repr=False)
    """The servers, where `engine=` gave URLs. They may hold passwords."""
