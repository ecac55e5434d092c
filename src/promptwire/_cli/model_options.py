"""The flags that choose a model and its engine."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from promptwire._gemma import GEMMA_MODELS
from promptwire._option_groups import Callback, add_group
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import check_dtype

if TYPE_CHECKING:
    from promptwire.engine_bridge import AsyncBridge, Bridge
    from promptwire.preprocess import InputPreprocessor
    from promptwire.profiles import ModelProfile

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """A model and how to run it, from the flags and then the profile."""

    name: str
    preprocessor_options: Mapping[str, Any]
    """Keywords of `InputPreprocessor.from_pretrained`: plain values, and only those given."""
    bridge_options: Mapping[str, Any]
    """The other keywords of a bridge: `engine`, `dtype`, `device` and `engine_options`."""
    profile: ModelProfile | None = None

    def preprocessor(self) -> InputPreprocessor:
        from promptwire.preprocess import InputPreprocessor

        return InputPreprocessor.from_pretrained(self.name, **self.preprocessor_options)

    def bridge(self) -> Bridge:
        """A started bridge, whose default parameters are the profile's."""
        from promptwire.engine_bridge import Bridge

        return Bridge(self.name, **self.bridge_keywords())

    def async_bridge(self) -> AsyncBridge:
        """The same, not yet started."""
        from promptwire.engine_bridge import AsyncBridge

        return AsyncBridge(self.name, **self.bridge_keywords())

    def bridge_keywords(self) -> dict[str, Any]:
        """Every keyword of `Bridge(self.name, ...)`. Fails if the profile's needs are not met."""
        given = {**self.preprocessor_options, **self.bridge_options}
        return given if self.profile is None else self.profile.bridge_options(**given)


def preprocessor_options(command: Callback) -> Callback:
    """Add the flags that choose a model. The command gets `model: ModelOptions`."""
    return add_group(command, "model", _model_flags(), _resolve)


def model_options(command: Callback) -> Callback:
    """Add those, and the flags that choose its engine."""
    return add_group(command, "model", [*_model_flags(), *_engine_flags()], _resolve)


def _model_flags() -> list[click.Option]:
    return [
        click.Option(
            ["-m", "--model", "model_name"],
            metavar="MODEL",
            help="A hub name, a folder, or a Gemma short name such as gemma-2-2b.  "
            f"[default: {DEFAULT_MODEL}]",
        ),
        click.Option(
            ["--model-id"], metavar="MODEL", help="A hub name or a folder, taken as it is."
        ),
        click.Option(
            ["--revision"], default="main", show_default=True, help="A branch, tag or commit."
        ),
        click.Option(["--tokenizer"], metavar="MODEL", help="Use another model's tokenizer."),
        click.Option(
            ["--chat-template"],
            type=click.Path(exists=True, dir_okay=False),
            help="A Jinja file to use as the chat template.",
        ),
        click.Option(
            ["--max-model-len"],
            type=click.IntRange(1),
            metavar="N",
            help="The limit on prompt and reply together.",
        ),
        click.Option(
            ["--trust-remote-code"], is_flag=True, help="Run code from the model's repository."
        ),
        click.Option(
            ["--profile"],
            metavar="NAME",
            help="A model profile: a shipped one's name, MODULE:CLASS or FILE.py:CLASS.",
        ),
        click.Option(
            ["--profile-config"],
            type=click.Path(exists=True, dir_okay=False),
            help="A YAML, JSON or TOML file of settings for the profile.",
        ),
    ]


def _engine_flags() -> list[click.Option]:
    return [
        click.Option(
            ["--engine", "engines"],
            multiple=True,
            metavar="ENGINE",
            help="auto, transformers, vllm, or a server's URL (repeat it for several).  "
            "[default: auto]",
        ),
        click.Option(
            ["--engine-option", "engine_options"],
            multiple=True,
            metavar="KEY=VALUE",
            help="One of the engine's own options. VALUE is JSON, or else text.",
        ),
        click.Option(
            ["--dtype"],
            default="auto",
            show_default=True,
            metavar="DTYPE",
            help="f32, f16 or bf16, or torch's name for one of them.",
        ),
        click.Option(["--device"], metavar="DEVICE", help="Such as cuda:1 or mps."),
        click.Option(["--cpu"], is_flag=True, help="The same as --device cpu."),
        click.Option(["--use-flash-attn"], is_flag=True, help="Use FlashAttention (CUDA only)."),
    ]


def _resolve(
    *,
    model_name: str | None,
    model_id: str | None,
    revision: str,
    tokenizer: str | None,
    chat_template: str | None,
    max_model_len: int | None,
    trust_remote_code: bool,
    profile: str | None,
    profile_config: str | None,
    **engine_flags: Any,
) -> ModelOptions:
    settings = _load_profile(profile, profile_config)
    trusted = trust_remote_code or (settings is not None and settings.trust_remote_code)
    options = {
        "revision": None if revision == "main" else revision,
        "tokenizer": tokenizer,
        "chat_template": None if chat_template is None else _read_template(chat_template),
        "max_model_len": max_model_len,
        "trust_remote_code": trusted or None,
    }
    return ModelOptions(
        name=_model_name(model_name, model_id, settings),
        preprocessor_options={key: value for key, value in options.items() if value is not None},
        bridge_options=_bridge_options(**engine_flags) if engine_flags else {},
        profile=settings,
    )


def _load_profile(name: str | None, config: str | None) -> ModelProfile | None:
    if name is None:
        if config is not None:
            raise click.UsageError("--profile-config needs --profile")
        return None
    from promptwire.profiles import find_profile

    kind = find_profile(name)
    return kind() if config is None else kind.from_file(config)


def _model_name(name: str | None, model_id: str | None, profile: ModelProfile | None) -> str:
    if model_id is not None:
        # Beside --model-id, a short name only tells the architecture, as the config does too.
        if name is not None and name != model_id and name not in GEMMA_MODELS:
            raise click.UsageError("--model and --model-id name two models; give one of them")
        return model_id
    if name is None:
        return DEFAULT_MODEL if profile is None else profile.model_id
    return name if os.path.isdir(name) else GEMMA_MODELS.get(name, name)


def _read_template(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start})") from None


def _bridge_options(
    *,
    engines: Sequence[str],
    engine_options: Sequence[str],
    dtype: str,
    device: str | None,
    cpu: bool,
    use_flash_attn: bool,
) -> dict[str, Any]:
    if cpu and device not in (None, "cpu"):
        raise click.UsageError(f"--cpu and --device {device} name two devices; give one of them")
    device = "cpu" if cpu else device
    dtype_name = check_dtype(dtype, "--dtype")
    engine = list(engines) if len(engines) > 1 else engines[0] if engines else "auto"
    options = dict(map(_engine_option, engine_options))
    if use_flash_attn:
        # Each engine spells the option its own way, so the choice cannot be left open.
        engine = "transformers" if engine == "auto" else engine
        options = _flash_attention(engine, device) | options
    return {"engine": engine, "dtype": dtype_name, "device": device, "engine_options": options}


def _engine_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise click.UsageError(f"--engine-option takes KEY=VALUE, not {text!r}")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        parsed = value
    return key.replace("-", "_"), parsed


def _flash_attention(engine: str | list[str], device: str | None) -> dict[str, Any]:
    if engine not in ("transformers", "vllm"):
        raise UnsupportedError("--use-flash-attn cannot be set for a server; start it that way")
    import torch

    if not (device or "cuda").startswith("cuda") or not torch.cuda.is_available():
        raise UnsupportedError("--use-flash-attn needs a CUDA GPU, and this run has none")
    if engine == "vllm":
        return {"attention_backend": "FLASH_ATTN"}
    return {"attn_implementation": "flash_attention_2"}
