"""Builds multimodal inputs from unexpanded ids and their items."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import torch
from PIL import Image

from promptwire.inputs import InputError, MultiModalInputs, UnsupportedError
from promptwire.inputs._checks import CheckedText, CheckedTokens
from promptwire.inputs._values import join_path
from promptwire.preprocess._media.cache import ByteCache, Scope
from promptwire.preprocess._media.decode import MediaDecoder, Video
from promptwire.preprocess._media.expand.batching import Batcher
from promptwire.preprocess._media.expand.counting import Count
from promptwire.preprocess._media.expand.items import Entry, Item, ItemStore, byte_size, check_bytes
from promptwire.preprocess._media.expand.splicing import Splicer
from promptwire.preprocess._media.io_options import NO_IO_OPTIONS, IOOptions, read_io_options
from promptwire.preprocess._media.options import (
    GROUPS,
    SAMPLING_OPTIONS,
    Options,
    check_options,
    check_sizes,
)
from promptwire.preprocess._media.processor import Processed, count_error

Items: TypeAlias = Mapping[str, Sequence[Item]]
Outputs: TypeAlias = Mapping[str, Sequence[Processed]]


class Expander:
    """The builder of multimodal inputs for one model. `expand` shows the steps."""

    def __init__(self, decoder: MediaDecoder, cache: ByteCache[Entry]) -> None:
        self.processor = decoder.processor
        self.limits = decoder.images.files.limits
        self.store = ItemStore(decoder, cache)
        self.splicer = Splicer(self.processor)
        self._batcher = Batcher(self.processor, self.limits)

    def scope(
        self, salt: str | None, options: Options | None, path: str, io: IOOptions = NO_IO_OPTIONS
    ) -> Scope:
        """Check a prompt's processor options, and return the scope of its cache keys."""
        where = join_path(path, "mm_processor_kwargs")
        options = dict(options or {})
        check_options(options, self.processor.known_options, where)
        check_sizes(options, self.processor.parts, where, self.limits)
        return Scope(salt, options, where, io)

    def placeholder_modality(self, modality: str, path: str) -> str:
        """The modality whose placeholder an item takes. For a video, that may be "image"."""
        placeholders = self.processor.placeholders
        if modality == "video" and "video" not in placeholders and "image" in placeholders:
            return "image"
        if modality not in placeholders:
            if modality in self.processor.parts:
                name = self.processor.name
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
        prompt: CheckedText | CheckedTokens,
        path: str,
        with_tensors: bool,
        room: int,
    ) -> MultiModalInputs:
        """Check the counts, decode and process the items, and splice their ids into `ids`.

        Inputs of more than `room` ids get no tensors, since they will be refused or truncated.
        """
        data, uuids = prompt.get("multi_modal_data", {}), prompt.get("multi_modal_uuids", {})
        salt, io = prompt.get("cache_salt"), read_io_options(prompt, path)
        where = join_path(path, "multi_modal_data")
        slots = {modality: self.placeholder_modality(modality, where) for modality in data}
        if len(set(slots.values())) < len(slots):
            raise InputError(
                f"{where} has images and video, but this model has one placeholder for both, so "
                "their order is unknown; send the frames as images, or use a session"
            )
        scope = self.scope(salt, prompt.get("mm_processor_kwargs"), path, io)
        self.check_counts(ids, {slots[name]: (name, len(data[name])) for name in data}, path)
        items = {
            modality: self.store.identify(modality, values, uuids.get(modality), scope, path)
            for modality, values in data.items()
        }
        if "video" not in self.processor.placeholders:
            # The processor must not get these options, which only choose the frames.
            for_video = (*SAMPLING_OPTIONS, GROUPS["video"])
            kept = {key: value for key, value in scope.options.items() if key not in for_video}
            if "video" in items:
                scope = self.scope(salt, kept, path)
                ids, items["image"] = self._frames_as_images(ids, items.pop("video"), scope, where)
            elif len(kept) < len(scope.options):
                raise InputError(
                    f"{join_path(path, 'mm_processor_kwargs')} has options for video, "
                    "but the prompt has no video"
                )
        found = self.splicer.find(ids)
        processed = self.process(items, with_tensors, room=room - len(ids) + len(found))
        queues = {modality: iter(results) for modality, results in processed.items()}
        expansions = [next(queues[modality]).ids for _, modality in found]
        expanded, ranges = self.splicer.splice(ids, found, expansions)
        inputs = new_inputs(items, scope, expanded, list(ids))
        for (_, modality), span in zip(found, ranges, strict=True):
            inputs["mm_placeholders"][modality].append(span)
        if with_tensors and len(expanded) <= room:
            inputs["mm_kwargs"] = self.tensors(inputs, items, processed, path)
        return inputs

    def check_counts(
        self, ids: Sequence[int], given: Mapping[str, tuple[str, int]], path: str
    ) -> None:
        """Refuse ids that do not have exactly one placeholder for each item.

        `given` maps each placeholder's modality to the modality and the number of its items.
        """
        subject = path or "the prompt"
        counts = Counter(filter(self.processor.media_ids.__contains__, ids))
        for slot, (text, token) in self.processor.placeholders.items():
            kind, count = given.get(slot, (slot, 0))
            if (found := counts.pop(token, 0)) != count:
                raise count_error(subject, found, text, count, kind)
        for token, found in counts.items():
            text = self.processor.tokenizer.decode([token], skip_special_tokens=False)
            raise InputError(
                f"{subject} has the token {text!r} {found} times, but only the expansion of "
                "a placeholder may hold it"
            )

    def process(
        self, items: Items, with_tensors: bool, *, room: int = sys.maxsize, in_stats: bool = True
    ) -> Outputs:
        """Each item's ids, and its tensors as long as the ids of all the items fit in `room`.

        Items are counted first where that is possible. The others add to the totals as they run.
        """
        flat = [item for group in items.values() for item in group]
        counts = self.store.count(flat) if with_tensors else [Count()] * len(flat)
        length = sum(len(count.ids) for count in counts)
        size = sum(count.tensor_bytes for count in counts)
        if with_tensors and length <= room:
            check_bytes(size, flat[-1].path, self.limits)
        outputs: dict[str, list[Processed]] = {modality: [] for modality in items}
        for item, count in zip(flat, counts, strict=True):
            result = self.store.process(item, with_tensors and length <= room, in_stats=in_stats)
            length += len(result.ids) - len(count.ids)
            if with_tensors and length <= room:
                size += byte_size(result.tensors) - count.tensor_bytes
                check_bytes(size, item.path, self.limits)
            else:
                result = Processed(result.ids)
            outputs[item.modality].append(result)
        return outputs

    def tensors(
        self, inputs: MultiModalInputs, items: Items, processed: Outputs, path: str
    ) -> dict[str, object]:
        """The `mm_kwargs` of inputs whose ids and ranges are final."""
        if any(result.tensors is None for group in processed.values() for result in group):
            # Merging at their edges made items fit that were too long when counted apart.
            processed = self.process(items, with_tensors=True, in_stats=False)
        ids = inputs["prompt_token_ids"]
        tensors: dict[str, object] = {}
        for modality, results in processed.items():
            where = f"{join_path(path, 'multi_modal_data')}[{modality!r}]"
            batch = self._batcher.batch(items[modality], [r.tensors or {} for r in results], where)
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
                    cast(torch.Tensor, row)[0, start : start + len(types[core])] = types[core]
        return tensors

    def _frames_as_images(
        self, ids: list[int], videos: Sequence[Item], scope: Scope, path: str
    ) -> tuple[list[int], list[Item]]:
        """The ids with an image placeholder for each frame, and the frames as image items."""
        for video in videos:
            self.store.store_unprocessed(video)
        frames = [cast(Video, video.media)[0] for video in videos]
        counts = list(map(len, frames))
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
            for video, pixels in zip(videos, frames, strict=True)
            for i, frame in enumerate(pixels)
        ]


def new_inputs(
    items: Items, scope: Scope, expanded: list[int], unexpanded: list[int]
) -> MultiModalInputs:
    """Inputs that still lack their ranges and tensors."""
    inputs: MultiModalInputs = {
        "type": "multimodal",
        "prompt_token_ids": expanded,
        "unexpanded_token_ids": unexpanded,
        "mm_data": {name: [item.media for item in group] for name, group in items.items()},
        "mm_hashes": {name: [item.key for item in group] for name, group in items.items()},
        "mm_placeholders": {name: [] for name in items},
    }
    if scope.salt is not None:
        inputs["cache_salt"] = scope.salt
    if scope.options:
        inputs["mm_processor_kwargs"] = dict(scope.options)
    return inputs
