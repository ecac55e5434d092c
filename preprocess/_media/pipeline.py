"""The media code's entry point. It loads the model's processor on first use."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from promptwire.inputs import (
    EncoderDecoderInputs,
    InputError,
    Limits,
    MultiModalInputs,
    PromptwireError,
    TokenInputs,
)
from promptwire.inputs._checks import MODALITIES, CheckedText, CheckedTokens
from promptwire.inputs._values import check_int, describe, join_path
from promptwire.preprocess._media.cache import ByteCache, MediaCacheStats
from promptwire.preprocess._media.files import Fetcher, FileReader
from promptwire.preprocess._media.io_options import check_colour
from promptwire.preprocess._media.loading import load_processor
from promptwire.preprocess._media.processor import ItemProcessor, config_media_ids, count_error
from promptwire.preprocess._media.speech_tags import language_tags
from promptwire.preprocess._model import ModelInfo, mentions_media
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from promptwire.preprocess._media.expand import Entry, Expander


class MediaPipeline:
    """The media operations of one model's preprocessor. It is thread-safe.

    With `with_tensors=False`, a method leaves `mm_kwargs` out and skips the work of making them.
    """

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: TextTokenizer,
        *,
        processor: object = None,
        limits: Limits,
        cache_bytes: int,
        background: Sequence[int],
        fetcher: Fetcher | None,
    ) -> None:
        if fetcher is not None and not callable(fetcher):
            raise InputError(f"fetcher must be a function of a URL, not {describe(fetcher)}")
        is_source = isinstance(processor, str | os.PathLike | None)
        if not is_source and not hasattr(processor, "valid_processor_kwargs"):
            raise InputError(
                "processor must be a hub name, a folder or a transformers processor, "
                f"not {describe(processor)}"
            )
        self._model, self._tokenizer = model, tokenizer
        self._given_processor = processor
        self._files = FileReader(limits, fetcher)
        self._background = check_colour(background, "image_background")
        self._cache: ByteCache[Entry] = ByteCache(check_int(cache_bytes, "media_cache_bytes"))
        self._lock = threading.Lock()
        self._is_loaded = processor is None and not mentions_media(model.config)
        self._expander: Expander | None = None
        self._fallback_ids: dict[int, str] | None = None
        """The config's media ids, set if the processor could not be loaded. They stay reserved."""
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
            for token, modality in (self._fallback_ids or {}).items()
        }

    @property
    def modalities(self) -> frozenset[str]:
        """The modalities that a prompt may have. A video may reach the model as images."""
        if self.encodes_audio:
            return frozenset({"audio"})
        taken = set()
        if expander := self._load_if_possible():
            for modality in MODALITIES:
                with suppress(PromptwireError):
                    expander.placeholder_modality(modality, "")
                    taken.add(modality)
        return frozenset(taken)

    @property
    def reserved_ids(self) -> frozenset[int]:
        """The ids of the placeholders, and the ids that only their expansions may hold."""
        return frozenset(self._require("the session").processor.media_ids)

    def spelling(self, modality: str) -> str:
        """The text that stands for one item. It is empty for audio that an encoder takes."""
        if self.encodes_audio and modality == "audio":
            return ""
        expander = self._require("the prompt")
        return self.placeholders[expander.placeholder_modality(modality, "the prompt")][0]

    def stats(self) -> MediaCacheStats:
        return self._cache.stats()

    def rollback_on_error(self) -> AbstractContextManager[None]:
        """A context for preparing one prompt. If it raises, its new cache entries are removed."""
        return self._cache.rollback_on_error()

    def check_no_placeholders(self, ids: Sequence[int], path: str) -> None:
        """Refuse a prompt that has a placeholder but no media items."""
        if self.encodes_audio:
            return
        if expander := self._load_if_possible():
            expander.check_counts(ids, {}, path)
        elif reserved := self._fallback_ids:
            for token, count in Counter(filter(reserved.__contains__, ids)).items():
                text = self._tokenizer.decode([token], skip_special_tokens=False)
                raise count_error(path or "the prompt", count, text, 0, reserved[token])

    def expand(
        self,
        ids: list[int],
        prompt: CheckedText | CheckedTokens,
        *,
        path: str,
        with_tensors: bool,
        room: int,
    ) -> MultiModalInputs:
        """Build a prompt's inputs from ids that have one placeholder for each item.

        Inputs of more than `room` ids get no tensors.
        """
        data, uuids = prompt.get("multi_modal_data", {}), prompt.get("multi_modal_uuids", {})
        # A chat's items come from its messages, so no earlier check has compared the counts.
        for modality, names in uuids.items():
            if len(names) != (count := len(data.get(modality, ()))):
                raise InputError(
                    f"{join_path(path, 'multi_modal_uuids')}[{modality!r}] has {len(names)} "
                    f"entries, but the prompt has {count} {modality} items"
                )
        expander = self._require(join_path(path, "multi_modal_data"))
        return expander.expand(ids, prompt, path, with_tensors, room)

    def with_tensors(self, inputs: MultiModalInputs) -> MultiModalInputs:
        """The inputs with their `mm_kwargs`, which are made if they are missing."""
        from promptwire.preprocess._media.expand import make_tensors

        if "mm_kwargs" in inputs:
            return inputs
        return {**inputs, "mm_kwargs": make_tensors(self._require("the prompt"), inputs)}

    def truncate(self, inputs: MultiModalInputs, keep: Sequence[range]) -> MultiModalInputs:
        from promptwire.preprocess._media.expand import truncate

        return truncate(self._require("the prompt"), inputs, keep)

    def slice(
        self, inputs: MultiModalInputs, start: int, stop: int, with_tensors: bool
    ) -> TokenInputs | MultiModalInputs:
        """The inputs between two positions that cut no item, without the items outside them."""
        from promptwire.preprocess._media.expand import slice_inputs

        return slice_inputs(self._require("the prompt"), inputs, start, stop, with_tensors)

    def join(
        self,
        first: TokenInputs | MultiModalInputs,
        second: TokenInputs | MultiModalInputs,
        *,
        with_tensors: bool,
    ) -> MultiModalInputs:
        from promptwire.preprocess._media.expand import join

        return join(self._require("the prompt"), first, second, with_tensors)

    def recheck(
        self, inputs: MultiModalInputs, *, path: str, with_tensors: bool
    ) -> MultiModalInputs:
        """Check that the ids, ranges, hashes and tensors of inputs follow from their items."""
        from promptwire.preprocess._media.expand import recheck_inputs

        expander = self._require(join_path(path, "mm_data"))
        return recheck_inputs(expander, inputs, path, self.encodes_audio, with_tensors)

    def encode_audio(
        self,
        encoder: Mapping[str, Any],
        decoder: Mapping[str, Any] | None,
        salt: str | None,
        *,
        path: str,
        with_tensors: bool,
    ) -> EncoderDecoderInputs:
        """Build the inputs of a model that `encodes_audio`. Pass a single prompt as both sides."""
        from promptwire.preprocess._media.expand import encode_audio

        expander = self._require(path or "the prompt")
        return encode_audio(expander, encoder, decoder, salt, path, with_tensors)

    def language_tags(self, decoder_ids: Sequence[int]) -> dict[int, list[int]]:
        """For a decoder prompt that leaves the language open, the ids to add for each language."""
        return language_tags(self._model, decoder_ids) if self.encodes_audio else {}

    def _require(self, path: str) -> "Expander":
        if (expander := self._load()) is None:
            raise InputError(f"{path} has media, but this model takes only text")
        return expander

    def _load_if_possible(self) -> "Expander | None":
        """Load the processor, but ignore a failure so that text prompts still work.

        A prompt with media goes through `_require`, which raises the error.
        """
        if self._fallback_ids is None:
            try:
                self._load()
            except PromptwireError:
                self._fallback_ids = config_media_ids(self._model)
        return self._expander

    def _load(self) -> "Expander | None":
        if not self._is_loaded:
            with self._lock:
                if not self._is_loaded:
                    self._expander = self._build()
                    self._is_loaded = True
        return self._expander

    def _build(self) -> "Expander | None":
        from promptwire.preprocess._media.decode import ImageDecoder, MediaDecoder
        from promptwire.preprocess._media.expand import Expander

        if (reference := load_processor(self._model, self._given_processor)) is None:
            return None
        processor = ItemProcessor(reference, self._model, self._tokenizer)
        decoder = MediaDecoder(processor, ImageDecoder(self._files, self._background))
        return Expander(decoder, self._cache)


def _has_audio_encoder(model: ModelInfo) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

    return model.config.model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
