"""Runs a transformers processor on media items, to get their ids and tensors."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._system import Array, Tensor, is_tensor
from promptwire.preprocess._media.options import Options, known_options, options_for
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._tokenize import TextTokenizer

_PARTS = {
    "image": ("image_processor",),
    "audio": ("audio_processor", "feature_extractor"),
    "video": ("video_processor",),
}
# This many special tokens go on each side of a placeholder, to show where its expansion starts
# and ends. With two, a tensor of one item's grid or size never has the shape of the ids.
_DELIMITERS = 2


@dataclass(frozen=True)
class Processed:
    """The processor's output for an item: the ids of its expansion, and its tensors."""

    ids: tuple[int, ...]
    tensors: Mapping[str, object] | None = None
    """`None` where only the ids were asked for."""
    token_types: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors such as `token_type_ids`, with a value for each of `ids`. Text has zero there."""


def is_token_types(name: str) -> bool:
    return name.endswith("token_type_ids")


def config_media_ids(model: ModelInfo) -> dict[int, str]:
    """The ids at which the model itself expects an item's features, each with its modality."""
    found = {}
    for modality, suffix in product(_PARTS, ("id", "index")):
        token = getattr(model.config, f"{modality}_token_{suffix}", None)
        if isinstance(token, int) and 0 <= token < model.vocab_size:
            found[token] = modality
    return found


def count_error(subject: str, found: int, text: str, count: int, kind: str) -> InputError:
    """The error for a prompt with `found` placeholders spelt `text`, but `count` items."""
    return InputError(
        f"{subject} has {found} {text!r} placeholder{'' if found == 1 else 's'}, but {count} "
        f"{kind} item{'' if count == 1 else 's'}; each item needs exactly one"
    )


class ItemProcessor:
    """A wrapper that runs a model's processor on items alone, and never changes its settings."""

    def __init__(self, reference: Any, model: ModelInfo, tokenizer: TextTokenizer) -> None:
        self.reference = reference
        self._fast_processor = _with_planar_rescaling(reference)
        self.parts = {
            modality: getattr(reference, name)
            for modality, names in _PARTS.items()
            for name in names
            if hasattr(reference, name)
        }
        """The sub-processor of each modality, or `None` where it could not be loaded."""
        self.known_options = known_options(reference, self.parts)
        self.placeholders: dict[str, tuple[str, int]] = {}
        """The text and the id of each modality's placeholder."""
        for modality in self.parts:
            if token := getattr(reference, f"{modality}_token", None):
                ids = tokenizer.encode_continuation(str(token))
                if ids == [reference.tokenizer.convert_tokens_to_ids(str(token))]:
                    self.placeholders[modality] = str(token), ids[0]
        own = {token: modality for modality, (_, token) in self.placeholders.items()}
        self.media_ids = config_media_ids(model) | own
        """The ids that only a placeholder or its expansion may hold, each with its modality."""
        self.control_ids = tokenizer.special_ids.union(self.media_ids)
        """The ids that are not plain text."""
        self.model, self.tokenizer = model, tokenizer
        self.name = type(reference).__name__

    def process(
        self, modality: str, items: Sequence[object], options: Options, path: str
    ) -> Processed:
        """Run the processor on the items, with a text of nothing but their placeholders."""
        if modality not in self.placeholders:
            return Processed((), dict(self._call(modality, items, options, path)))
        edge_text, edge = self._delimiters()
        text = edge_text + self.placeholders[modality][0] * len(items) + edge_text
        output = self._call(modality, items, options, path, text=[text], add_special_tokens=False)
        ids = output["input_ids"][0].tolist()
        body = ids[_DELIMITERS:-_DELIMITERS]
        if ids != [*edge, *body, *edge] or self.control_ids.isdisjoint(body):
            raise self._unsupported("rewrites the text around a placeholder")
        tensors, token_types = {}, {}
        for name, value in output.items():
            if is_token_types(name):
                token_types[name] = value[0, _DELIMITERS:-_DELIMITERS].clone()
            elif name in ("input_ids", "attention_mask", "video_metadata"):
                continue
            elif _has_value_per_token(value, len(ids)):
                raise self._unsupported(f"makes {name}, which depends on the whole text")
            else:
                tensors[name] = value
        return Processed(tuple(body), tensors, token_types)

    @cached_property
    def assumed_fps(self) -> float | None:
        """The rate that the processor gives a video that has none, if it needs one."""
        metadata = {"fps": None, "total_num_frames": 4, "frames_indices": range(4)}
        video = np.zeros((4, 64, 64, 3), np.uint8), metadata
        text = [self.placeholders["video"][0]]
        with suppress(InputError, LookupError):
            output = self._call("video", [video], {}, "", text=text, return_metadata=True)
            return float(output["video_metadata"][0].fps or 0) or None
        return None

    def replaces_neighbours(self, modality: str, before: int, after: int) -> bool:
        """Whether the processor replaces these two neighbours along with the placeholder."""
        replace = getattr(self.reference, "get_text_with_replacements", None)
        if replace is None or not self.control_ids.issuperset((before, after)):
            return False
        wrapped = [before, self.placeholders[modality][1], after]
        text = self.tokenizer.decode(wrapped, skip_special_tokens=False)
        replacements = [["?"] if name == modality else [] for name in ("image", "video", "audio")]
        return bool(replace([text], *replacements)[0] == ["?"])

    def _call(
        self, modality: str, items: Sequence[object], options: Options, path: str, **text: object
    ) -> Any:
        arguments = options_for(modality, options) | _item_arguments(modality, items) | text
        try:
            return self._fast_processor(**arguments, return_tensors="pt")
        except ImportError as error:
            raise UnsupportedError(f"{self.name} cannot process {path}: {error}") from error
        except Exception as error:
            # Processors check little, so a bad size or option can surface as any error.
            given = " with these mm_processor_kwargs" if options else ""
            reason = " ".join(str(error).split()) or type(error).__name__
            raise InputError(f"{self.name} cannot process {path}{given}: {reason}") from error

    def _delimiters(self) -> tuple[str, list[int]]:
        tokenizer = self.reference.tokenizer
        token = next(t for t in tokenizer.all_special_ids if t not in self.media_ids)
        token = token if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        return tokenizer.convert_ids_to_tokens(token) * _DELIMITERS, [token] * _DELIMITERS

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} {reason}; promptwire needs a processor that expands each item alone"
        )


def _item_arguments(modality: str, items: Sequence[Any]) -> dict[str, object]:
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


def _has_value_per_token(value: object, length: int) -> bool:
    return is_tensor(value) and not value.is_floating_point() and value.shape[:2] == (1, length)


def _with_planar_rescaling(processor: Any) -> Any:
    """A copy of the processor that gives the same values faster.

    Processors with the pillow backend rescale a channels-first view of interleaved pixels, which
    is slow in NumPy. The copy makes that view contiguous first.
    """
    if getattr(getattr(processor, "image_processor", None), "backend", None) != "pil":
        return processor

    def rescale(image: Array, *args: object, **kwargs: object) -> object:
        return processor.image_processor.rescale(np.ascontiguousarray(image), *args, **kwargs)

    faster = copy.copy(processor)
    faster.image_processor = copy.copy(processor.image_processor)
    faster.image_processor.rescale = rescale
    return faster
