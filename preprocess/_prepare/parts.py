"""The parts of a model that preparing a prompt needs: tokenizer, media, chat and plugins."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

from promptwire.inputs import Limits
from promptwire.preprocess._model import ModelInfo, chat_tokenizer, mentions_media
from promptwire.preprocess._plugins import IOProcessor, PluginRegistry
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

    from promptwire.preprocess._chat import ChatRenderer
    from promptwire.preprocess._media import MediaPipeline

_Part = TypeVar("_Part")


class MediaOptions(TypedDict):
    """The caller's options for `MediaPipeline`. Stored pickles hold these keys."""

    processor: "str | os.PathLike[str] | ProcessorMixin | None"
    cache_bytes: int
    background: tuple[int, int, int]
    fetcher: Callable[[str], bytes] | None


class Settings(TypedDict):
    """The caller's options for a preprocessor. Stored pickles hold these keys."""

    limits: Limits
    chat_template: str | None
    media_options: MediaOptions
    io_processors: Mapping[str, IOProcessor] | None


class ModelParts:
    """A model's preprocessing parts. Media, chat and plugins are built on first use."""

    def __init__(
        self, model: ModelInfo, tokenizer: TextTokenizer, **settings: Unpack[Settings]
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.limits = settings["limits"]
        has_processor = settings["media_options"]["processor"] is not None
        self.may_take_media = has_processor or mentions_media(model.config)
        self.chat_template = settings["chat_template"]
        """The caller's template, which replaces the model's own."""
        self.loaded_model: PreTrainedModel | None = None
        """The caller's model, if the preprocessor was built from one. It is not pickled."""

    @cached_property
    def media(self) -> "MediaPipeline":
        from promptwire.preprocess._media import MediaPipeline

        options = self.settings["media_options"]
        media = MediaPipeline(self.model, self.tokenizer, limits=self.limits, **options)
        return self._keep_first("media", media)

    @cached_property
    def chat(self) -> "ChatRenderer":
        from promptwire.preprocess._chat import ChatRenderer

        chat = ChatRenderer(
            self.model,
            self._chat_tokenizer,
            template=self.chat_template,
            media=self.media if self.may_take_media else None,
            limits=self.limits,
        )
        return self._keep_first("chat", chat)

    @cached_property
    def plugins(self) -> PluginRegistry:
        plugins = PluginRegistry(self.settings["io_processors"], self.limits, self)
        return self._keep_first("plugins", plugins)

    @property
    def encodes_audio(self) -> bool:
        """Whether the model's encoder takes audio and no text, as Whisper's does."""
        return self.may_take_media and self.media.encodes_audio

    @property
    def modalities(self) -> frozenset[str]:
        """Which of "image", "audio" and "video" the model takes. A text model loads nothing."""
        return self.media.modalities if self.may_take_media else frozenset()

    def placeholder(self, modality: str) -> str:
        return self.media.spelling(modality)

    def has_chat_template(self) -> bool:
        owners = (self, self.media.processor, self._chat_tokenizer.reference)
        return any(getattr(owner, "chat_template", None) for owner in owners)

    def rollback_on_error(self) -> AbstractContextManager[None]:
        """Wrap a request's preparation, so that a refused one leaves nothing in the media cache."""
        return self.media.rollback_on_error() if self.may_take_media else nullcontext()

    def check_no_placeholders(self, ids: Sequence[int], path: str) -> None:
        """Refuse ids that contain a media placeholder but come with no media."""
        if self.may_take_media:
            self.media.check_no_placeholders(ids, path)

    @cached_property
    def _chat_tokenizer(self) -> TextTokenizer:
        reference = chat_tokenizer(self.tokenizer.reference)
        return self.tokenizer if reference is self.tokenizer.reference else TextTokenizer(reference)

    def _keep_first(self, name: str, part: _Part) -> _Part:
        # Since Python 3.12 `cached_property` has no lock, so two threads may each build a part.
        first: _Part = vars(self).setdefault(name, part)
        return first
