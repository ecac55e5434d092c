"""The flags that choose a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from promptwire._cli.options.engine import ENGINE_FLAGS, resolve_engine_flags
from promptwire._cli.streams import EXISTING_FILE
from promptwire._config import GEMMA_MODELS, Callback, add_group
from promptwire.inputs._json import decode_text

if TYPE_CHECKING:
    from promptwire.engine_bridge import AsyncBridge, Bridge, BridgeOptions
    from promptwire.preprocess import InputPreprocessor
    from promptwire.profiles import ModelProfile

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model and its options. A flag overrides the profile."""

    name: str
    preprocessor_options: Mapping[str, Any]
    """The keywords of `InputPreprocessor.from_pretrained` that the user gave."""
    bridge_options: BridgeOptions
    """The other keywords of a bridge: `engine`, `dtype`, `device` and `engine_options`."""
    profile: ModelProfile | None = None

    def preprocessor(self) -> InputPreprocessor:
        from promptwire.preprocess import InputPreprocessor

        return InputPreprocessor.from_pretrained(self.name, **self.preprocessor_options)

    def bridge(self) -> Bridge:
        """Create a bridge whose default sampling parameters are the profile's."""
        from promptwire.engine_bridge import Bridge

        return Bridge(self.name, **self.bridge_keywords())

    def async_bridge(self) -> AsyncBridge:
        """Like `bridge`, but asynchronous."""
        from promptwire.engine_bridge import AsyncBridge

        return AsyncBridge(self.name, **self.bridge_keywords())

    def bridge_keywords(self) -> BridgeOptions:
        """Every keyword of `Bridge(self.name, ...)`. Fails if the profile's needs are not met."""
        given = cast("BridgeOptions", {**self.preprocessor_options, **self.bridge_options})
        return given if self.profile is None else self.profile.bridge_options(**given)


_FLAGS = [
    click.Option(
        ["-m", "--model", "model_name"],
        metavar="MODEL",
        help="A hub name, a folder, or a Gemma short name such as gemma-2-2b.  "
        f"[default: {DEFAULT_MODEL}]",
    ),
    click.Option(["--model-id"], metavar="MODEL", help="A hub name or a folder, taken as it is."),
    click.Option(
        ["--revision"], default="main", show_default=True, help="A branch, tag or commit."
    ),
    click.Option(["--tokenizer"], metavar="MODEL", help="Use another model's tokenizer."),
    click.Option(["--chat-template"], type=EXISTING_FILE, help="A chat template in Jinja."),
    click.Option(
        ["--max-model-len"],
        type=click.IntRange(1),
        metavar="N",
        help="The limit on prompt and reply together.",
    ),
    click.Option(["--trust-remote-code"], is_flag=True, help="Run the model repository's code."),
    click.Option(
        ["--profile"],
        metavar="NAME",
        help="A model profile: a shipped one's name, MODULE:CLASS or FILE.py:CLASS.",
    ),
    click.Option(
        ["--profile-config"],
        type=EXISTING_FILE,
        help="A YAML, JSON or TOML file of settings for the profile.",
    ),
]


def preprocessor_options(command: Callback) -> Callback:
    """Add the flags that choose a model. The command gets `model: ModelOptions`."""
    return add_group(command, "model", _FLAGS, _resolve)


def model_options(command: Callback) -> Callback:
    """Add the model flags and the engine flags. The command gets `model: ModelOptions`."""
    return add_group(command, "model", [*_FLAGS, *ENGINE_FLAGS], _resolve)


def _resolve(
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
        bridge_options=resolve_engine_flags(**engine_flags) if engine_flags else {},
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
        # A Gemma short name may accompany --model-id. It only names the architecture, which is
        # read from the model's config anyway.
        if name is not None and name != model_id and name not in GEMMA_MODELS:
            raise click.UsageError("--model and --model-id name two models; give one of them")
        return model_id
    if name is None:
        return DEFAULT_MODEL if profile is None else profile.model_id
    return name if os.path.isdir(name) else GEMMA_MODELS.get(name, name)


def _read_template(path: str) -> str:
    text = decode_text(Path(path).read_bytes(), path)
    return text.replace("\r\n", "\n").replace("\r", "\n")
