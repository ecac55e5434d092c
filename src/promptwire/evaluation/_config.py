"""Reads an evaluation config. Each setting is applied, refused, or listed as not applying."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass

from promptwire._config.settings import read_settings
from promptwire.evaluation._model_section import read_transformers, read_vllm
from promptwire.evaluation._runner_section import read_tensorrt
from promptwire.evaluation._schema import Root, TokenizeKwargs, Tokenizer, read_section
from promptwire.evaluation._settings import NO_EFFECT, ModelSettings
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import check_dtype

# Arguments of apply_chat_template. Passed on as template variables, they would have no effect.
_TOKENIZER_KEYWORDS = (
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "padding",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tools",
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A validated evaluation config."""

    tree: dict[str, object]
    """The file as it was read, with the overrides in it."""
    root: Root
    settings: ModelSettings
    add_special_tokens: bool
    template_kwargs: dict[str, object]
    truncate_to: int | None


def read_config(path: str | os.PathLike[str], overrides: Mapping[str, object]) -> Config:
    """Read a config file. `overrides` maps dotted names, such as `runner.tp`, to new values."""
    tree = read_settings(path)
    try:
        return config_of(_overridden(tree, overrides))
    except (InputError, UnsupportedError) as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None


def config_of(tree: dict[str, object]) -> Config:
    root = read_section(Root, tree, "")
    settings = _model_settings(root)
    settings.dtype = check_dtype(settings.dtype, "the model's dtype")
    tokenizer = read_section(Tokenizer, root.tokenizer, "tokenizer")
    kwargs = read_section(TokenizeKwargs, root.tokenize_kwargs, "tokenize_kwargs")

    location = tokenizer.pretrained_model_name_or_path
    if settings.tokenizer is None:
        settings.tokenizer = location
    elif location not in (None, settings.tokenizer):
        settings.mark_unused(
            "runner.tokenizer_dir comes first", "tokenizer.pretrained_model_name_or_path"
        )
    settings.trust_remote_code |= tokenizer.trust_remote_code
    unused = {"use_fast", "padding_side", "model_max_length"}
    if kwargs.truncation and kwargs.max_length is None:
        unused.remove("model_max_length")
    settings.mark_unused(
        NO_EFFECT, *(f"tokenizer.{key}" for key in tokenizer.given() if key in unused)
    )
    if kwargs.max_length and not kwargs.truncation:
        settings.mark_unused("they need tokenize_kwargs.truncation", "tokenize_kwargs.max_length")
    if root.reasoning_content_length is not None:
        settings.mark_unused("they need model.reasoning_parser", "reasoning_content_length")
    if str((root.wandb or {}).get("launch")).lower() in ("true", "yes", "on", "1"):
        settings.mark_unused("nothing is sent to Weights & Biases", "wandb.launch")

    variables = dict(kwargs.model_extra or {})
    for name in variables:
        if name in _TOKENIZER_KEYWORDS or not root.apply_chat_template:
            raise UnsupportedError(
                f"tokenize_kwargs.{name[:100]} cannot be applied; the section takes "
                "add_special_tokens, truncation, max_length and, with apply_chat_template, "
                "the template's variables"
            )
    max_length = kwargs.max_length or tokenizer.model_max_length
    return Config(
        tree=tree,
        root=root,
        settings=settings,
        add_special_tokens=kwargs.add_special_tokens,
        template_kwargs=variables,
        truncate_to=max_length if kwargs.truncation else None,
    )


def _model_settings(root: Root) -> ModelSettings:
    if root.model and root.runner:
        raise InputError("a config has a runner section or a model section, not both")
    if root.model and "pretrained_model_name_or_path" in root.model:
        return read_transformers(root)
    if root.pipeline_kwargs:
        raise UnsupportedError("pipeline_kwargs needs model.pretrained_model_name_or_path")
    return read_vllm(root) if root.model else read_tensorrt(root)


def _overridden(tree: dict[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    tree = copy.deepcopy(tree)
    for dotted, value in overrides.items():
        *sections, name = dotted.split(".")
        node = tree
        for section in sections:
            if node.get(section) is None:
                node[section] = {}
            if not isinstance(child := node[section], dict):
                raise InputError(f"{dotted} cannot be set, since {section} is not a section")
            node = child
        node[name] = value
    return tree
