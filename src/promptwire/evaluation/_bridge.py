"""Locates a config's model, and creates the bridge that runs it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from promptwire.engine_bridge import AsyncBridge, Engine, EngineSetup, auto_engine
from promptwire.evaluation._settings import ModelSettings
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_dtype
from promptwire.preprocess import InputPreprocessor

_ALREADY_RUNNING = "the engine is already running"
_GIVE_A_MODEL = "give the Hugging Face model's name or folder there, or with --model"


def locate_model(
    settings: ModelSettings, model: str | None, notify: Callable[[str], object]
) -> str:
    """Resolve the model, tokenizer and adapter in `settings`, and return the model's name.

    `model` is the caller's replacement. For an adapter's folder, the name is that folder's, and
    `settings.model` becomes its base model.
    """
    key = settings.model_key
    if model is not None:
        settings.tokenizer = settings.revision = None
        key = "the model"
    elif settings.model is None:
        raise InputError(f"runner.engine_dir is missing; {_GIVE_A_MODEL}")
    name = os.path.expanduser(model or settings.model or "")
    settings.tokenizer = settings.tokenizer and os.path.expanduser(settings.tokenizer)
    if _is_built_engine(Path(name)):
        if settings.tokenizer in (None, name):
            raise UnsupportedError(f"{key} is a built TensorRT engine; {_GIVE_A_MODEL}")
        name = settings.tokenizer or name
        notify(f"{key} is a built TensorRT engine, so the weights are read from {name}")
    elif name.startswith(("/", ".")) and not os.path.isdir(name):
        raise InputError(f"{key} is {name!r}, which is not a folder; {_GIVE_A_MODEL}")
    base = _json_object(Path(name, "adapter_config.json")).get("base_model_name_or_path")
    settings.model = name
    if isinstance(base, str) and settings.params.lora_adapter is None:
        settings.params = settings.params.replace(lora_adapter=name)
        settings.model = base
    return name


def _is_built_engine(folder: Path) -> bool:
    return "build_config" in _json_object(folder / "config.json") or (
        os.path.isdir(folder) and any(folder.glob("*.engine"))
    )


def _json_object(path: Path) -> dict[str, object]:
    try:
        tree = parse(path.read_bytes(), str(path), allow_nan=True)
    except (OSError, InputError):
        return {}  # Loading the model reports whatever is wrong with its files.
    return tree if isinstance(tree, dict) else {}


def create_bridge(
    settings: ModelSettings,
    engine: str | Sequence[str] | Engine,
    dtype: str,
    device: str | None,
    given_options: Mapping[str, object],
    notify: Callable[[str], object],
) -> AsyncBridge:
    """Create a bridge, without starting it. The caller's arguments override `settings`.

    Settings that the engine lacks are marked as unused in `settings`.
    """
    # Creating a bridge loads nothing. It refuses an unknown engine before any download.
    AsyncBridge(settings.model or "", engine=engine)
    is_local = isinstance(engine, str) and not {":", "@"} & set(engine)
    # A server or an Engine object already has a dtype and a device.
    dtype = check_dtype(settings.dtype if is_local and dtype == "auto" else dtype)
    device = device or (settings.device if is_local else None)
    if not is_local and (settings.dtype != "auto" or settings.device):
        settings.mark_unused(_ALREADY_RUNNING, "the model's dtype and device")
    preprocessor = _preprocessor(settings, dtype, notify)
    if engine == "auto":
        setup = EngineSetup(preprocessor=preprocessor, dtype=dtype, device=device)
        engine = "transformers" if settings.params.extra_args else auto_engine(setup)
    options = engine_options(settings, str(engine) if is_local else None)
    if device or (options.get("device_map") == "auto" and _gpu_count() < 2):
        options.pop("device_map", None)
    return AsyncBridge(
        preprocessor,
        engine=engine,
        dtype=dtype,
        device=device,
        engine_options={**options, **given_options},
    )


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def engine_options(settings: ModelSettings, engine: str | None) -> dict[str, object]:
    """Translate the settings for the named engine. `None` stands for one that already runs."""
    options: dict[str, object] = {}
    reason = f"the {engine} engine has no such option" if engine else _ALREADY_RUNNING
    for setting in settings.engine_settings:
        if engine and engine in setting.options:
            options |= setting.options[engine]
        elif setting.changes_replies:
            raise UnsupportedError(f"{setting.key} cannot be applied: {reason}; use --engine vllm")
        elif setting.is_given:
            settings.mark_unused(reason, setting.key)
    if engine == "vllm" and settings.params.lora_adapter:
        options["enable_lora"] = True
    return options


def _preprocessor(
    settings: ModelSettings, dtype: str, notify: Callable[[str], object]
) -> InputPreprocessor:
    load = partial(
        InputPreprocessor.from_pretrained,
        settings.model or "",
        tokenizer=None if settings.tokenizer == settings.model else settings.tokenizer,
        revision=settings.revision,
        trust_remote_code=settings.trust_remote_code,
        dtype=None if dtype == "auto" else dtype,
    )
    preprocessor = load(max_model_len=None)
    wanted, own = settings.max_model_len, preprocessor.model.max_model_len
    if wanted is not None and wanted < own:
        return load(max_model_len=wanted)
    if wanted is not None and wanted > own and settings.max_model_len_key:
        notify(f"{settings.max_model_len_key} is {wanted:,}, but the model holds {own:,} tokens")
    return preprocessor
