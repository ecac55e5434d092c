"""The options that both bridges take, and their checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from typing_extensions import TypedDict

from promptwire.engine_bridge._engines import EngineChoice, check_engine
from promptwire.engine_bridge._protocol import Engine, LogprobsMode
from promptwire.inputs import DEFAULT_LIMITS, InputError, Limits, SamplingParams
from promptwire.inputs._values import check_dtype, check_float, check_keys, check_mapping, describe
from promptwire.preprocess import InputPreprocessor, IOProcessor

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

Model: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | InputPreprocessor"


class PreprocessorOptions(TypedDict, total=False):
    """The options that are passed on to `InputPreprocessor.from_pretrained`."""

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
    """The keyword arguments of `Bridge` and `AsyncBridge`, for code that passes them on."""

    engine: EngineChoice
    dtype: str | torch.dtype
    device: str | torch.device | None
    engine_options: Mapping[str, Any] | None
    sampling_params: SamplingParams | None
    timeout: float | None
    logprobs_mode: LogprobsMode


class Settings:
    """A bridge's options, checked. Creating this loads nothing."""

    def __init__(self, model: Model, options: BridgeOptions) -> None:
        self.engine = check_engine(options.get("engine", "auto"))
        self.dtype = check_dtype(options.get("dtype") or "auto")
        device, timeout = options.get("device"), options.get("timeout")
        self.device = None if device is None else str(device)
        self.timeout = None if timeout is None else check_float(timeout, "timeout", 0, above=True)
        self.engine_options = dict(
            check_mapping(options.get("engine_options") or {}, "engine_options")
        )
        self.logprobs_mode = options.get("logprobs_mode", "raw")
        check_keys([self.logprobs_mode], ("raw", "processed"), noun="logprobs_mode")
        self.given = options.copy()
        if self.engine_options:
            self.given["engine_options"] = self.engine_options.copy()
        self.sampling_params = params = options.get("sampling_params")
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"sampling_params must be a SamplingParams, not {describe(params)}")

        self._model = model
        names = PreprocessorOptions.__annotations__
        loading = {
            key: value for key, value in options.items() if key in names and value is not None
        }
        self._loading = cast(PreprocessorOptions, loading)
        is_ready = isinstance(model, InputPreprocessor)
        self.limits = (
            cast(InputPreprocessor, model).limits
            if is_ready
            else self._loading.get("limits", DEFAULT_LIMITS)
        )
        if not isinstance(self.limits, Limits):
            raise InputError(f"limits must be a Limits, not {describe(self.limits)}")
        if is_ready and loading:
            raise InputError(
                f"{min(loading)} cannot go with a ready preprocessor; "
                "give it to InputPreprocessor.from_pretrained"
            )
        if isinstance(self.engine, Engine) and (self.engine_options or self.device):
            name = "engine_options" if self.engine_options else "device"
            raise InputError(f"{name} cannot go with a ready engine; give it to the engine")

    def load_preprocessor(self) -> InputPreprocessor:
        if isinstance(self._model, InputPreprocessor):
            return self._model
        return InputPreprocessor.from_pretrained(
            cast("str | PreTrainedModel", self._model),
            dtype=None if self.dtype == "auto" else self.dtype,
            **self._loading,
        )
