"""The one place that calls a transformers processor: items in, their ids and tensors out."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._system import Tensor, is_tensor
from promptwire.preprocess._media.options import known_options, options_for
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._tokenize import TextTokenizer

_PARTS = {
    "image": ("image_processor",),
    "audio": ("audio_processor", "feature_extractor"),
    "video": ("video_processor",),
}
# Control tokens on each side of a placeholder, which show where its expansion starts and ends.
# With two, no tensor of one item's grid or size has the shape of a tensor of tokens.
_FENCE = 2


@dataclass(frozen=True)
class Processed:
    """What the processor makes of an item."""

    ids: tuple[int, ...]
    tensors: Mapping[str, Any] | None = None
    """`None` where only the ids were asked for."""
    token_types: Mapping[str, Tensor] = field(default_factory=dict)
    """Inputs with a value for each of `ids`, and zero for text."""


def is_token_types(name: str) -> bool:
    return name.endswith("token_type_ids")


def config_media_ids(model: ModelInfo) -> dict[int, str]:
    """The ids at which the model itself expects an item's features, each with its modality."""
    found = {
        getattr(model.config, f"{modality}_token_{suffix}", None): modality
        for modality in _PARTS
        for suffix in ("id", "index")
    }
    return {
        token: modality
        for token, modality in found.items()
        if isinstance(token, int) and 0 <= token < model.vocab_size
    }


class ItemProcessor:
    """A model's processor, whose settings are never changed."""

    def __init__(self, reference: Any, model: ModelInfo, tokenizer: TextTokenizer) -> None:
        self.reference = reference
        self._run = _with_planar_rescaling(reference)
        self.parts: dict[str, Any] = {
            modality: getattr(reference, name)
            for modality, names in _PARTS.items()
            for name in names
            if hasattr(reference, name)
        }
        """The sub-processor of each modality, or `None` where it could not be loaded."""
        self.known_options = known_options(reference, self.parts)
        self.placeholders: dict[str, tuple[str, int]] = {}
        for modality in self.parts:
            if token := getattr(reference, f"{modality}_token", None):
                ids = tokenizer.encode_continuation(str(token))
                if ids == [reference.tokenizer.convert_tokens_to_ids(str(token))]:
                    self.placeholders[modality] = str(token), ids[0]
        own = {token: modality for modality, (_, token) in self.placeholders.items()}
        self.media_ids = config_media_ids(model) | own
        """Every id that may come only from an item."""
        self.control_ids = tokenizer.special_ids.union(self.media_ids)
        self._tokenizer = tokenizer
        self._name = type(reference).__name__

    def process(
        self, modality: str, items: Sequence[Any], options: Mapping[str, Any], path: str
    ) -> Processed:
        """Run the processor on the items, with only their placeholders for text."""
        if modality not in self.placeholders:
            return Processed((), dict(self._call(modality, items, options, path)))
        fence_text, fence = self._fence()
        text = fence_text + self.placeholders[modality][0] * len(items) + fence_text
        output = self._call(modality, items, options, path, text=[text], add_special_tokens=False)
        ids = output["input_ids"][0].tolist()
        body = ids[_FENCE:-_FENCE]
        if ids != [*fence, *body, *fence] or self.control_ids.isdisjoint(body):
            raise self._not_by_item("rewrites the text around a placeholder")
        tensors, token_types = {}, {}
        for name, value in output.items():
            if is_token_types(name):
                token_types[name] = value[0, _FENCE:-_FENCE].clone()
            elif name in ("input_ids", "attention_mask", "video_metadata"):
                continue
            elif is_tensor(value) and _follows_tokens(value, len(ids)):
                raise self._not_by_item(f"makes {name}, which depends on the whole text")
            else:
                tensors[name] = value
        return Processed(tuple(body), tensors, token_types)

    def drops_wrapper(self, modality: str, before: int, after: int) -> bool:
        """Whether the processor replaces these two neighbours along with the placeholder."""
        replace = getattr(self.reference, "get_text_with_replacements", None)
        if replace is None or not self.control_ids.issuperset((before, after)):
            return False
        wrapped = [before, self.placeholders[modality][1], after]
        text = self._tokenizer.decode(wrapped, skip_special_tokens=False)
        replacements = [["?"] if name == modality else [] for name in ("image", "video", "audio")]
        return bool(replace([text], *replacements)[0] == ["?"])

    def _call(
        self,
        modality: str,
        items: Sequence[Any],
        options: Mapping[str, Any],
        path: str,
        **text: Any,
    ) -> Any:
        arguments = options_for(modality, options) | self._arguments(modality, items) | text
        try:
            return self._run(**arguments, return_tensors="pt")
        except ImportError as error:
            raise UnsupportedError(f"{self._name} cannot process {path}: {error}") from error
        except Exception as error:
            # Processors check little, so a bad size or option can surface as any error.
            given = " with these mm_processor_kwargs" if options else ""
            reason = " ".join(str(error).split()) or type(error).__name__
            raise InputError(f"{self._name} cannot process {path}{given}: {reason}") from error

    def _arguments(self, modality: str, items: Sequence[Any]) -> dict[str, Any]:
        if modality == "image":
            return {"images": list(items)}
        if modality == "audio":
            return {"audio": [samples for samples, _ in items], "sampling_rate": items[0][1]}
        return {
            "videos": [frames for frames, _ in items],
            "video_metadata": [
                {
                    **metadata,
                    # Some processors pad this list in place.
                    "frames_indices": list(metadata["frames_indices"]),
                    "height": frames.shape[1],
                    "width": frames.shape[2],
                }
                for frames, metadata in items
            ],
            "do_sample_frames": False,
            "input_data_format": "channels_last",
        }

    def _fence(self) -> tuple[str, list[int]]:
        tokenizer = self.reference.tokenizer
        token = next(t for t in tokenizer.all_special_ids if t not in self.media_ids)
        token = token if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        return tokenizer.convert_ids_to_tokens(token) * _FENCE, [token] * _FENCE

    def _not_by_item(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._name} {reason}; promptwire needs a processor that expands each item alone"
        )


def _follows_tokens(tensor: Tensor, length: int) -> bool:
    return not tensor.is_floating_point() and tuple(tensor.shape[:2]) == (1, length)


def _with_planar_rescaling(processor: Any) -> Any:
    """A twin of the processor that gives the same values sooner.

    Pillow-backed processors work on channels-first views of interleaved pixels, which NumPy
    steps through three values at a time. Only that memory layout changes here.
    """
    images: Any = getattr(processor, "image_processor", None)
    if getattr(images, "backend", None) != "pil":
        return processor

    def rescale(image: Any, *args: Any, **kwargs: Any) -> Any:
        return images.rescale(np.ascontiguousarray(image), *args, **kwargs)

    twin = copy.copy(processor)
    twin.image_processor = copy.copy(images)
    twin.image_processor.rescale = rescale
    return twin
