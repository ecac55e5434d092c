"""The options that both bridges take, and their checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from typing_extensions import TypedDict

from promptwire.engine_bridge._engines import EngineChoice
from promptwire.inputs import Limits, SamplingParams

if TYPE_CHECKING:
    import torch

    from promptwire.preprocess import InputPreprocessor, IOProcessor

Model: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | InputPreprocessor"


class PreprocessorOptions(TypedDict, total=False):
    """Passed on to `InputPreprocessor.from_pretrained`."""

    tokenizer: Any
    processor: Any
    chat_template: str | None
    max_model_len: int | None
    revision: str | None
    trust_remote_code: bool
    limits: Limits
    media_cache_bytes: int
    image_background: tuple[int, int, int]
    fetcher: Callable[[str], bytes] | None
    io_processors: Mapping[str, IOProcessor] | None


class BridgeOptions(PreprocessorOptions, total=False):
    engine: EngineChoice
    dtype: str | torch.dtype
    device: str | torch.device | None
    engine_options: Mapping[str, Any] | None
    sampling_params: SamplingParams | None
    timeout: float | None
