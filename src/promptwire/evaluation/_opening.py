"""From a config's settings and the caller's choices to a bridge."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptwire.engine_bridge import AsyncBridge, Engine, EngineSetup, auto_engine
from promptwire.evaluation._settings import ModelSettings
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import check_dtype
from promptwire.preprocess import InputPreprocessor

_GIVE_A_MODEL = "give the Hugging Face model's name or folder there, or with --model"


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the caller gave, which comes before the config."""

    engine: str | Sequence[str] | Engine
    dtype: str
    device: str | None
    engine_options: Mapping[str, Any]


def locate_model(
    settings: ModelSettings, model: str | None, notify: Callable[[str], object]
) -> str:
    """Settle the model, and with it the tokenizer and the adapter, in `settings`."""
    place = settings.model_place
    if model is not None:
        settings.tokenizer = settings.revision = None
        place = "the model"
    elif settings.model is None:
        raise InputError(f"runner.engine_dir is missing; {_GIVE_A_MODEL}")
    name = os.path.expanduser(model or settings.model or "")
    settings.tokenizer = settings.tokenizer and os.path.expanduser(settings.tokenizer)
    if _is_built_engine(Path(name)):
        if settings.tokenizer in (None, name):
            raise UnsupportedError(f"{place} is a built TensorRT engine; {_GIVE_A_MODEL}")
        name = settings.tokenizer or name
        notify(f"{place} is a built TensorRT engine, so the weights are read from {name}")
    elif name.startswith(("/", ".")) and not os.path.isdir(name):
        raise InputError(f"{place} is {name!r}, which is not a folder; {_GIVE_A_MODEL}")
    base = _json_object(Path(name, "adapter_config.json")).get("base_model_name_or_path")
    if isinstance(base, str) and settings.params.lora_adapter is None:
        settings.params = settings.params.replace(lora_adapter=name)
        settings.model = base
    else:
        settings.model = name
    return name


def _is_built_engine(folder: Path) -> bool:
    return "build_config" in _json_object(folder / "config.json") or (
        os.path.isdir(folder) and any(folder.glob("*.engine"))
    )


def _json_object(path: Path) -> dict[str, Any]:
    try:
        tree = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}  # Loading the model reports whatever is wrong with its files.
    return tree if isinstance(tree, dict) else {}


def open_bridge(
    settings: ModelSettings, choices: Choices, notify: Callable[[str], object]
) -> AsyncBridge:
    """A bridge that has not started. What its engine lacks is set aside in `settings`."""
    engine: Any = choices.engine
    # Creating a bridge loads nothing. It refuses an unknown engine before any download.
    AsyncBridge(settings.model or "", engine=engine)
    is_local = isinstance(engine, str) and not {":", "@"} & set(engine)
    # A server, or a ready engine, has its dtype and its device already.
    dtype = check_dtype(settings.dtype if is_local and choices.dtype == "auto" else choices.dtype)
    device = choices.device or (settings.device if is_local else None)
    if not is_local and (settings.dtype != "auto" or settings.device):
        settings.set_aside("the engine is already running", "the model's dtype and device")
    preprocessor = _preprocessor(settings, dtype, notify)
    if engine == "auto":
        setup = EngineSetup(preprocessor=preprocessor, dtype=dtype, device=device)
        engine = "transformers" if settings.params.extra_args else auto_engine(setup)
    options = engine_options(settings, engine if is_local else None)
    if "device_map" in options and (device or (options["device_map"] == "auto" and _gpus() < 2)):
        del options["device_map"]
    return AsyncBridge(
        preprocessor,
        engine=engine,
        dtype=dtype,
        device=device,
        engine_options={**options, **choices.engine_options},
    )


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()


def engine_options(settings: ModelSettings, engine: str | None) -> dict[str, Any]:
    """The config's settings as this engine spells them. `None` is an engine that already runs."""
    options: dict[str, Any] = {}
    lack = f"the {engine} engine has no such option" if engine else "the engine is already running"
    for setting in settings.engine_settings:
        if engine in setting.options:
            options |= setting.options[engine]
        elif setting.changes_replies:
            raise UnsupportedError(f"{setting.place} cannot be applied: {lack}; use --engine vllm")
        else:
            settings.set_aside(lack, setting.place)
    if engine == "vllm" and settings.params.lora_adapter:
        options["enable_lora"] = True
    return options


def _preprocessor(
    settings: ModelSettings, dtype: str, notify: Callable[[str], object]
) -> InputPreprocessor:
    def load(max_model_len: int | None) -> InputPreprocessor:
        assert settings.model is not None
        return InputPreprocessor.from_pretrained(
            settings.model,
            tokenizer=None if settings.tokenizer == settings.model else settings.tokenizer,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            dtype=None if dtype == "auto" else dtype,
            max_model_len=max_model_len,
        )

    preprocessor = load(None)
    wanted, own = settings.max_model_len, preprocessor.model.max_model_len
    if wanted is not None and wanted < own:
        return load(wanted)
    if wanted is not None and wanted > own and settings.max_model_len_place:
        notify(f"{settings.max_model_len_place} is {wanted:,}, but the model holds {own:,} tokens")
    return preprocessor
