"""Holds a model's parts, and sends each kind of checked prompt to the right one."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from promptwire.inputs import ChatPrompt, InputError, Limits, ProcessorInputs
from promptwire.inputs._checks import CheckedPrompt, is_processed
from promptwire.preprocess._model import ModelInfo, mentions_media
from promptwire.preprocess._prepare.encoder_decoder import prepare_pair
from promptwire.preprocess._prepare.recheck import recheck
from promptwire.preprocess._prepare.singleton import prepare_chat, prepare_singleton
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from promptwire.preprocess._chat import ChatRenderer
    from promptwire.preprocess._media import MediaPipeline
    from promptwire.preprocess._plugins import IOProcessor, PluginRegistry, ResolvedPlugin

Checked: TypeAlias = CheckedPrompt | ProcessorInputs


class Prepared(NamedTuple):
    """Model-ready inputs, and what a bridge needs to know of the prompt that they came from."""

    inputs: ProcessorInputs
    is_chat: bool = False
    chat_prompt: ChatPrompt | None = None
    """The chat that the ids were made from, after truncation."""
    plugin: "ResolvedPlugin | None" = None


class Pipeline:
    """Everything behind an `InputPreprocessor`. Media, chat and plugins are built at first use."""

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: TextTokenizer,
        *,
        limits: Limits,
        chat_template: str | None,
        media_options: Mapping[str, Any],
        io_processors: "Mapping[str, IOProcessor] | None",
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.limits = limits
        self.may_take_media = media_options["processor"] is not None or mentions_media(model.config)
        self.chat_template = self._chat_template = chat_template
        """The caller's template, which replaces the model's own."""
        self._media_options = media_options
        self._io_processors = io_processors
        self._parts: dict[str, Any] = {}
        self._lock = threading.RLock()
        self.loaded_model: PreTrainedModel | None = None
        """The caller's model, if the preprocessor was built from one. It is not pickled."""

    @property
    def media(self) -> "MediaPipeline":
        return cast("MediaPipeline", self._part("media", self._build_media))

    @property
    def chat(self) -> "ChatRenderer":
        return cast("ChatRenderer", self._part("chat", self._build_chat))

    @property
    def plugins(self) -> "PluginRegistry":
        return cast("PluginRegistry", self._part("plugins", self._build_plugins))

    def prepare(
        self,
        checked: Checked,
        *,
        path: str = "",
        max_length: int | None = None,
        truncate: Side | None = None,
        with_tensors: bool = True,
    ) -> Prepared:
        """Make inputs of a checked prompt, or check processed inputs against the model.

        The result may share parts with `checked`, which is not changed. Without `with_tensors`,
        `mm_kwargs` may be left out.
        """
        budget = budget_for(self.model.max_model_len, max_length, truncate)
        with self.rollback_on_error():
            return self._prepare(checked, budget, path, with_tensors)

    def rollback_on_error(self) -> AbstractContextManager[None]:
        """Around a request's preparation, so that a refused one binds no uuid to an item."""
        return self.media.rollback_on_error() if self.may_take_media else nullcontext()

    def _prepare(self, checked: Checked, budget: Budget, path: str, with_tensors: bool) -> Prepared:
        if is_processed(checked):
            return Prepared(
                recheck(self, cast(ProcessorInputs, checked), budget, path, with_tensors)
            )
        prompt, plugin = self.resolve(cast(CheckedPrompt, checked), path)
        if self.model.is_encoder_decoder:
            inputs, chat = prepare_pair(self, prompt, budget, path, with_tensors)
            return Prepared(inputs, chat is not None, chat, plugin)
        if "encoder_prompt" in prompt:
            raise self.no_encoder(path)
        if "messages" in prompt:
            rendered, chat = prepare_chat(self, prompt, budget, path, with_tensors)
            return Prepared(rendered, True, chat, plugin)
        return Prepared(prepare_singleton(self, prompt, budget, path, with_tensors), plugin=plugin)

    def resolve(
        self, prompt: CheckedPrompt, path: str
    ) -> "tuple[CheckedPrompt, ResolvedPlugin | None]":
        """The prompt that a data prompt's plugin makes of it. Any other prompt stays as it is."""
        if "data_format" not in prompt:
            return prompt, None
        return self.plugins.resolve(prompt, path)

    def check_no_placeholders(self, ids: Sequence[int], path: str) -> None:
        """Refuse ids that come with no media, yet have a media placeholder."""
        if self.may_take_media:
            self.media.check_no_placeholders(ids, path)

    def no_encoder(self, path: str) -> InputError:
        return InputError(
            f"{path or 'the prompt'} is an encoder and decoder pair, but this model is "
            "decoder-only; pass a single prompt"
        )

    def _part(self, name: str, build: Callable[[], object]) -> object:
        if name not in self._parts:
            with self._lock:
                if name not in self._parts:
                    self._parts[name] = build()
        return self._parts[name]

    def _build_media(self) -> "MediaPipeline":
        from promptwire.preprocess._media import MediaPipeline

        return MediaPipeline(self.model, self.tokenizer, limits=self.limits, **self._media_options)

    def _build_chat(self) -> "ChatRenderer":
        from promptwire.preprocess._chat import ChatRenderer

        return ChatRenderer(
            self.model,
            self.tokenizer,
            template=self.chat_template,
            media=lambda: self.media if self.may_take_media else None,
            limits=self.limits,
        )

    def _build_plugins(self) -> "PluginRegistry":
        from promptwire.preprocess._plugins import PluginRegistry

        return PluginRegistry(
            self._io_processors,
            limits=self.limits,
            placeholder=lambda modality: self.media.spelling(modality),
            has_template=self._has_chat_template,
        )

    def _has_chat_template(self) -> bool:
        owners = (self.media.processor, self.tokenizer.reference)
        return bool(self.chat_template) or any(getattr(o, "chat_template", None) for o in owners)
