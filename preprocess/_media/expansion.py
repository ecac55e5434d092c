"""Builds multimodal inputs from unexpanded ids and their items."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from PIL import Image

from promptwire.inputs import InputError, MultiModalInputs, PlaceholderRange, UnsupportedError
from promptwire.inputs._values import join_path
from promptwire.preprocess._media.batching import Batcher
from promptwire.preprocess._media.cache import ByteCache
from promptwire.preprocess._media.identity import Scope
from promptwire.preprocess._media.images import ImageDecoder
from promptwire.preprocess._media.items import Entry, Item, ItemStore
from promptwire.preprocess._media.options import GROUPS, SAMPLING_OPTIONS, check_options
from promptwire.preprocess._media.processor import ItemProcessor, Processed
from promptwire.preprocess._media.splicing import Splicer
from promptwire.preprocess._tokenize import TextTokenizer

Items: TypeAlias = Mapping[str, Sequence[Item]]


class Expander:
    """The parts that need the model's processor."""

    def __init__(
        self,
        processor: ItemProcessor,
        tokenizer: TextTokenizer,
        images: ImageDecoder,
        cache: ByteCache[Entry],
    ) -> None:
        self.processor = processor
        self.limits = images.files.limits
        self.store = ItemStore(processor, images, cache)
        self.splicer = Splicer(processor, tokenizer)
        self._batcher = Batcher(processor)

    def scope(self, salt: str | None, options: Mapping[str, Any] | None, path: str) -> Scope:
        where = join_path(path, "mm_processor_kwargs")
        options = dict(options or {})
        check_options(options, self.processor.known_options, where)
        return Scope(salt, options, where)

    def slot(self, modality: str, path: str) -> str:
        """The modality whose placeholder an item takes."""
        placeholders = self.processor.placeholders
        if modality == "video" and "video" not in placeholders and "image" in placeholders:
            return "image"
        if modality not in placeholders:
            name = type(self.processor.reference).__name__
            if modality in self.processor.parts:
                raise UnsupportedError(f"{name} has no placeholder token for {modality} items")
            takes = " and ".join(placeholders) or "no such"
            raise InputError(f"{path} has {modality} items, but this model takes {takes} items")
        if self.processor.parts[modality] is None:
            raise UnsupportedError(
                "this model's video processor needs torchvision, which is not installed; "
                "install the torchvision that matches your torch, or send the frames as images"
            )
        return modality

    def expand(
        self,
        ids: list[int],
        data: Mapping[str, Sequence[object]],
        uuids: Mapping[str, Sequence[str | None]],
        options: Mapping[str, Any] | None,
        salt: str | None,
        path: str,
        with_tensors: bool,
    ) -> MultiModalInputs:
        where = join_path(path, "multi_modal_data")
        slots = {modality: self.slot(modality, where) for modality in data}
        if len(set(slots.values())) < len(slots):
            raise InputError(
                f"{where} has images and video, but this model has one placeholder for both, so "
                "their order is unknown; send the frames as images, or use a session"
            )
        scope = self.scope(salt, options, path)
        self.check_counts(ids, {slots[name]: (name, len(data[name])) for name in data}, path)
        items = {
            modality: self.store.identify(modality, values, uuids.get(modality), scope, path)
            for modality, values in data.items()
        }
        if "video" not in self.processor.placeholders:
            # These options are spent once the frames are chosen.
            spent = (*SAMPLING_OPTIONS, GROUPS["video"])
            kept = {key: value for key, value in scope.options.items() if key not in spent}
            if "video" in items:
                videos = items.pop("video")
                for video in videos:
                    self.store.remember(video, scope)
                scope = self.scope(salt, kept, path)
                ids, items["image"] = self._as_images(ids, videos, scope, where)
            elif len(kept) < len(scope.options):
                raise InputError(
                    f"{join_path(path, 'mm_processor_kwargs')} has options for video, "
                    "but the prompt has no video"
                )
        return self.build(ids, items, scope, path, with_tensors)

    def check_counts(
        self, ids: Sequence[int], given: Mapping[str, tuple[str, int]], path: str
    ) -> None:
        """`given` has, for a placeholder's modality, the kind and number of its items."""
        subject = path or "the prompt"
        counts = Counter(filter(self.processor.media_ids.__contains__, ids))
        for slot, (text, token) in self.processor.placeholders.items():
            kind, count = given.get(slot, (slot, 0))
            if (found := counts.pop(token, 0)) != count:
                raise count_error(subject, found, text, count, kind)
        for token, found in counts.items():
            text = self.splicer.tokenizer.decode([token], skip_special_tokens=False)
            raise InputError(
                f"{subject} has the token {text!r} {found} times, but only the expansion of "
                "a placeholder may hold it"
            )

    def build(
        self, ids: list[int], items: Items, scope: Scope, path: str, with_tensors: bool
    ) -> MultiModalInputs:
        """Inputs from ids that have one placeholder for each item."""
        processed = self.process(items, scope, with_tensors)
        found = self.splicer.find(ids)
        queues = {modality: iter(results) for modality, results in processed.items()}
        expansions = [next(queues[modality]).ids for _, modality in found]
        expanded, ranges = self.splicer.splice(ids, found, expansions)
        inputs = describe_items(items, scope, expanded, list(ids))
        for (_, modality), span in zip(found, ranges, strict=True):
            inputs["mm_placeholders"][modality].append(span)
        if with_tensors:
            inputs["mm_kwargs"] = self.tensors(inputs, items, processed, scope, path)
        return inputs

    def process(
        self, items: Items, scope: Scope, with_tensors: bool, *, counts: bool = True
    ) -> dict[str, list[Processed]]:
        return {
            modality: [
                self.store.process(i, scope, with_tensors=with_tensors, counts=counts) for i in some
            ]
            for modality, some in items.items()
        }

    def tensors(
        self,
        inputs: MultiModalInputs,
        items: Items,
        processed: Mapping[str, Sequence[Processed]],
        scope: Scope,
        path: str,
    ) -> dict[str, Any]:
        """The `mm_kwargs` of inputs whose ids and ranges are final."""
        ids = inputs["prompt_token_ids"]
        tensors: dict[str, Any] = {}
        for modality, results in processed.items():
            media = [item.media for item in items[modality]]
            parts = [result.tensors or {} for result in results]
            where = f"{join_path(path, 'multi_modal_data')}[{modality!r}]"
            batch = self._batcher.batch(modality, media, parts, scope, where)
            if shared := tensors.keys() & batch.keys():
                raise UnsupportedError(
                    f"this model's processor puts several modalities in {min(shared)}, "
                    "so a prompt can hold only one of them"
                )
            tensors |= batch
            for result, span in zip(results, inputs["mm_placeholders"][modality], strict=True):
                for name, types in result.token_types.items():
                    core = self.splicer.core(result.ids)
                    start = ids.index(result.ids[core.start], span.offset)
                    row = tensors.setdefault(name, torch.zeros(1, len(ids), dtype=types.dtype))
                    row[0, start : start + core.stop - core.start] = types[core]
        return tensors

    def _as_images(
        self, ids: list[int], videos: Sequence[Item], scope: Scope, path: str
    ) -> tuple[list[int], list[Item]]:
        """The ids with a placeholder for each frame, and the frames as items."""
        counts = [len(video.media[0]) for video in videos]
        if sum(counts) > self.limits.max_media_items:
            raise InputError(
                f"{path} has {sum(counts)} frames, which this model takes as images, but "
                f"limits.max_media_items is {self.limits.max_media_items}; "
                "take fewer with num_frames or fps in mm_processor_kwargs"
            )
        ids = list(ids)
        positions = [position for position, name in self.splicer.find(ids) if name == "image"]
        for position, count in reversed(list(zip(positions, counts, strict=True))):
            ids[position : position + 1] *= count
        return ids, [
            self.store.by_content("image", Image.fromarray(frame), scope, f"{video.path}[{i}]")
            for video in videos
            for i, frame in enumerate(video.media[0])
        ]


def describe_items(
    items: Items, scope: Scope, expanded: list[int], unexpanded: list[int]
) -> MultiModalInputs:
    """Inputs that still lack their ranges and tensors."""
    ranges: dict[str, list[PlaceholderRange]] = {modality: [] for modality in items}
    inputs: MultiModalInputs = {
        "type": "multimodal",
        "prompt_token_ids": expanded,
        "unexpanded_token_ids": unexpanded,
        "mm_data": {name: [item.media for item in some] for name, some in items.items()},
        "mm_hashes": {name: [item.key for item in some] for name, some in items.items()},
        "mm_placeholders": ranges,
    }
    if scope.options:
        inputs["mm_processor_kwargs"] = dict(scope.options)
    return inputs


def count_error(subject: str, found: int, text: str, count: int, kind: str) -> InputError:
    return InputError(
        f"{subject} has {found} {text!r} placeholder{'' if found == 1 else 's'}, but {count} "
        f"{kind} item{'' if count == 1 else 's'}; each item needs exactly one"
    )
