"""What the rest of the preprocessor asks of media. Nothing heavy is loaded before it is needed."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from promptwire.inputs import (
    EncoderDecoderInputs,
    InputError,
    Limits,
    MultiModalInputs,
    PromptwireError,
    TokenInputs,
)
from promptwire.inputs._values import check_int, check_list, describe, join_path
from promptwire.preprocess._media.cache import ByteCache, MediaCacheStats
from promptwire.preprocess._media.files import Fetcher, FileReader
from promptwire.preprocess._media.loading import load_processor
from promptwire.preprocess._media.processor import ItemProcessor, config_media_ids
from promptwire.preprocess._model import ModelInfo, mentions_media
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from promptwire.preprocess._media.expansion import Expander
    from promptwire.preprocess._media.items import Entry


class MediaPipeline:
    """Thread-safe. Without `with_tensors`, a method leaves `mm_kwargs` out and skips what work it can."""

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: TextTokenizer,
        *,
        processor: Any = None,
        limits: Limits,
        cache_bytes: int,
        background: Sequence[int],
        fetcher: Fetcher | None,
    ) -> None:
        if fetcher is not None and not callable(fetcher):
            raise InputError(f"fetcher must be a function of a URL, not {describe(fetcher)}")
        is_source = processor is None or isinstance(processor, str | os.PathLike)
        if not is_source and not hasattr(processor, "valid_processor_kwargs"):
            raise InputError(
                "processor must be a hub name, a folder or a transformers processor, "
                f"not {describe(processor)}"
            )
        self._model, self._tokenizer = model, tokenizer
        self._given, self._is_source = processor, is_source
        self._files = FileReader(limits, fetcher)
        self._background = _check_colour(background, "image_background")
        self._cache: ByteCache[Entry] = ByteCache(check_int(cache_bytes, "media_cache_bytes"))
        self._lock = threading.Lock()
        self._is_loaded = processor is None and not mentions_media(model.config)
        self._expander: Expander | None = None
        self._has_failed = False
        self.encodes_audio = model.is_encoder_decoder and _has_audio_encoder(model)

    @property
    def processor(self) -> Any:
        """The transformers processor, or `None` if the model has none that loads."""
        expander = self._load_if_possible()
        return expander and expander.processor.reference

    @property
    def placeholders(self) -> Mapping[str, tuple[str, int]]:
        """The text and the id of each modality's placeholder."""
        if expander := self._load_if_possible():
            return expander.processor.placeholders
        return {
            modality: (self._tokenizer.decode([token], skip_special_tokens=False), token)
            for token, modality in self._fallback_ids().items()
        }

    @property
    def reserved_ids(self) -> frozenset[int]:
        """The placeholders, and the ids that only their expansions hold."""
        return frozenset(self._require("the session").processor.media_ids)

    def spelling(self, modality: str) -> str:
        """The text that stands for one item. It is empty for audio that an encoder takes."""
        if self.encodes_audio and modality == "audio":
            return ""
        expander = self._require("the prompt")
        return expander.processor.placeholders[expander.slot(modality, "the prompt")][0]

    def stats(self) -> MediaCacheStats:
        return self._cache.stats()

    def rollback_on_error(self) -> AbstractContextManager[None]:
        """Around a prompt's whole preparation, so that a refused one binds no uuid to an item."""
        return self._cache.rollback_on_error()

    def check_no_placeholders(self, ids: Sequence[int], path: str) -> None:
        """Refuse ids that come with no items, yet have a place for one."""
        if self.encodes_audio:
            return
        if expander := self._load_if_possible():
            expander.check_counts(ids, {}, path)
        elif reserved := self._fallback_ids():
            from promptwire.preprocess._media.expansion import count_error

            for token, count in Counter(filter(reserved.__contains__, ids)).items():
                text = self._tokenizer.decode([token], skip_special_tokens=False)
                raise count_error(path or "the prompt", count, text, 0, reserved[token])

    def expand(
        self,
        ids: list[int],
        data: Mapping[str, Sequence[object]] | None,
        uuids: Mapping[str, Sequence[str | None]] | None,
        options: Mapping[str, Any] | None,
        salt: str | None,
        *,
        path: str,
        with_tensors: bool,
    ) -> MultiModalInputs:
        """Inputs from ids that have one placeholder for each item of a checked prompt."""
        data, uuids = data or {}, uuids or {}
        # A chat's items and its uuids meet only here.
        for modality, names in uuids.items():
            if len(names) != (count := len(data.get(modality, ()))):
                raise InputError(
                    f"{join_path(path, 'multi_modal_uuids')}[{modality!r}] has {len(names)} entries, "
                    f"but the prompt has {count} {modality} items"
                )
        expander = self._require(join_path(path, "multi_modal_data"))
        inputs = expander.expand(ids, data, uuids, options, salt, path, with_tensors)
        if salt is not None:
            inputs["cache_salt"] = salt
        return inputs

    def truncate(self, inputs: MultiModalInputs, keep: Sequence[range]) -> MultiModalInputs:
        from promptwire.preprocess._media.editing import truncate

        return truncate(self._require("the prompt"), inputs, keep)

    def join(
        self,
        first: TokenInputs | MultiModalInputs,
        second: TokenInputs | MultiModalInputs,
        *,
        with_tensors: bool,
    ) -> MultiModalInputs:
        from promptwire.preprocess._media.editing import join

        return join(self._require("the prompt"), first, second, with_tensors)

    def recheck(
        self, inputs: MultiModalInputs, *, path: str, with_tensors: bool
    ) -> MultiModalInputs:
        """Processed inputs whose ids, ranges, hashes and tensors all follow from their items."""
        from promptwire.preprocess._media.recheck import recheck
        from promptwire.preprocess._media.speech import recheck_audio

        expander = self._require(join_path(path, "mm_data"))
        if self.encodes_audio:
            return recheck_audio(expander, self._model, inputs, path, with_tensors)
        return recheck(expander, inputs, path, with_tensors)

    def encode_audio(
        self,
        encoder: Mapping[str, Any],
        decoder: Mapping[str, Any] | None,
        salt: str | None,
        *,
        path: str,
        with_tensors: bool,
    ) -> EncoderDecoderInputs:
        """Both sides for a model that `encodes_audio`. A single prompt is passed as both."""
        from promptwire.preprocess._media.speech import encode_audio

        expander = self._require(path or "the prompt")
        return encode_audio(expander, self._model, encoder, decoder, salt, path, with_tensors)

    def language_tags(self, decoder_ids: Sequence[int]) -> dict[int, list[int]]:
        """For a decoder prompt that leaves the language open, the ids to add for each language."""
        from promptwire.preprocess._media.speech import language_tags

        return language_tags(self._model, decoder_ids) if self.encodes_audio else {}

    def _require(self, path: str) -> "Expander":
        expander = self._load()
        if expander is None:
            raise InputError(f"{path} has media, but this model takes only text")
        return expander

    def _load_if_possible(self) -> "Expander | None":
        """Text prompts work even if the processor does not load. One with media says why."""
        if not self._has_failed:
            try:
                self._load()
            except PromptwireError:
                self._has_failed = True
        return self._expander

    def _fallback_ids(self) -> dict[int, str]:
        return config_media_ids(self._model) if self._has_failed else {}

    def _load(self) -> "Expander | None":
        if not self._is_loaded:
            with self._lock:
                if not self._is_loaded:
                    self._expander = self._build()
                    self._is_loaded = True
        return self._expander

    def _build(self) -> "Expander | None":
        from promptwire.preprocess._media.expansion import Expander
        from promptwire.preprocess._media.images import ImageDecoder

        reference = load_processor(self._model, self._given) if self._is_source else self._given
        if reference is None:
            return None
        processor = ItemProcessor(reference, self._model, self._tokenizer)
        images = ImageDecoder(self._files, self._background)
        return Expander(processor, self._tokenizer, images, self._cache)


def _has_audio_encoder(model: ModelInfo) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

    return model.config.model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES


def _check_colour(value: object, path: str) -> tuple[int, int, int]:
    channels = check_list(value, path, "three integers")
    if len(channels) != 3:
        raise InputError(f"{path} must be (red, green, blue), but has {len(channels)} entries")
    red, green, blue = (check_int(c, f"{path}[{i}]", 0, 255) for i, c in enumerate(channels))
    return red, green, blue
