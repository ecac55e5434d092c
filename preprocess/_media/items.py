"""One item's way from the caller's value to its ids and tensors, through the cache."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._system import is_array, is_image, is_tensor
from promptwire.inputs._values import copy_tree, join_path
from promptwire.preprocess._media.audio import AudioDecoder, is_bare
from promptwire.preprocess._media.cache import ByteCache
from promptwire.preprocess._media.cores import cpu_slot
from promptwire.preprocess._media.counting import TokenCounter
from promptwire.preprocess._media.identity import Scope, has_content, serialised
from promptwire.preprocess._media.images import ImageDecoder
from promptwire.preprocess._media.options import options_for
from promptwire.preprocess._media.processor import ItemProcessor, Processed
from promptwire.preprocess._media.sampling import FrameSampler
from promptwire.preprocess._media.video import VideoDecoder

_ENTRY_BYTES = 512


@dataclass(frozen=True)
class Item:
    modality: str
    media: Any
    """Normalised, and not shared with the cache."""
    key: str
    path: str
    has_uuid: bool = False
    content: list[bytes] | None = None
    """What an image's key is the hash of."""


@dataclass(frozen=True)
class Entry:
    """What the cache holds of an item."""

    scope: str
    processed: Processed | None = None
    media: Any = None
    """Kept only under a uuid, which may come again without its data."""
    content: list[bytes] | None = None


class ItemStore:
    def __init__(
        self, processor: ItemProcessor, images: ImageDecoder, cache: ByteCache[Entry]
    ) -> None:
        self._processor = processor
        self._images = images
        self._cache = cache
        self._counter = TokenCounter(processor)
        self._by_likeness: ByteCache[str] = ByteCache(2**22)

    def identify(
        self,
        modality: str,
        values: Sequence[object],
        uuids: Sequence[str | None] | None,
        scope: Scope,
        path: str,
    ) -> list[Item]:
        """Decode a prompt's items of one modality, and give each its key."""
        items: dict[int, Item] = {}
        first_with: dict[str, int] = {}
        # Items with data come first, so that one without can borrow from its twin.
        for i in sorted(range(len(values)), key=lambda i: values[i] is None):
            value, uuid = values[i], uuids[i] if uuids else None
            where = f"{join_path(path, 'multi_modal_data')}[{modality!r}][{i}]"
            if uuid is None:
                items[i] = self.by_content(modality, value, scope, where)
            elif (twin := first_with.setdefault(uuid, i)) == i:
                items[i] = self._by_uuid(modality, value, uuid, scope, where)
            else:
                if value is not None:
                    self._check_same(items[twin], values[twin], value, scope, where)
                items[i] = replace(items[twin], path=where)
        if modality == "audio" and any(map(is_bare, values)):
            warnings.warn(
                f"audio with no rate is taken to be at the model's {self._audio().rate} Hz; "
                "pass (samples, rate)",
                stacklevel=1,
            )
        return [items[i] for i in range(len(values))]

    def by_content(self, modality: str, value: object, scope: Scope, path: str) -> Item:
        media = self._decode(modality, value, scope, path)
        if modality != "image":
            return Item(modality, media, scope.content_key(modality, media), path)
        # Comparing an image with its likely twin in the cache is quicker than hashing it.
        likeness = scope.likeness_key(media)
        key = self._by_likeness.get(likeness)
        twin = None if key is None else self._cache.get(key)
        content = None if twin is None else twin.content
        if key is None or content is None or not has_content(media, content):
            content = serialised(media)
            key = scope.image_key(content)
            self._by_likeness.put(likeness, key, _ENTRY_BYTES)
        return Item(modality, media, key, path, content=content)

    def reidentify(self, modality: str, value: object, key: str, scope: Scope, path: str) -> Item:
        """An item of processed inputs. Its key stays only if it is known to stand for it."""
        item = self.by_content(modality, value, scope, path)
        entry = None if key == item.key else self._cache.get(key)
        if entry is None or entry.media is None or entry.scope != scope.name:
            return item
        is_same = is_image(entry.media) == is_image(item.media) and (
            scope.content_key(modality, entry.media) == item.key
        )
        return Item(modality, item.media, key, path, has_uuid=True) if is_same else item

    def process(
        self, item: Item, scope: Scope, *, with_tensors: bool, counts: bool = True
    ) -> Processed:
        """The item's ids, and with `with_tensors` its tensors, which belong to the cache."""
        entry = self._cache.get(item.key) or Entry(scope.name)
        # Without its media, an entry may be of another item that once had this uuid.
        processed = None if item.has_uuid and entry.media is None else entry.processed
        is_hit = processed is not None and (processed.tensors is not None or not with_tensors)
        if counts:
            self._cache.count(hit=is_hit)
        if processed is None or not is_hit:
            processed = self._run(item, scope, with_tensors)
            self._keep(item, replace(entry, processed=processed, content=item.content))
        return processed

    def remember(self, item: Item, scope: Scope) -> None:
        """Keep an item with a uuid that will not be processed as it is."""
        if item.has_uuid and self._cache.get(item.key) is None:
            self._keep(item, Entry(scope.name))

    def _run(self, item: Item, scope: Scope, with_tensors: bool) -> Processed:
        if not with_tensors and item.modality not in self._processor.placeholders:
            return Processed(())
        skips = not with_tensors and item.modality == "image"
        if skips and (ids := self._counter.ids(item.media, scope, item.path)):
            return Processed(ids)
        with cpu_slot():
            processed = self._processor.process(
                item.modality, [item.media], scope.options, item.path
            )
            # A processor's tensor may share memory with the item, which the caller gets back.
            return replace(processed, tensors=copy_tree(processed.tensors, item.path))

    def _keep(self, item: Item, entry: Entry) -> None:
        if item.has_uuid and entry.media is None:
            media = copy_tree(item.media, item.path, self._images.files.limits)
            entry = replace(entry, media=media)
            self._cache.mark_tentative(item.key)
        kept = entry.processed or Processed(())
        size = 8 * len(kept.ids) + _size(
            [entry.media, entry.content, kept.tensors, kept.token_types]
        )
        self._cache.put(item.key, entry, _ENTRY_BYTES + size)

    def _by_uuid(self, modality: str, value: object, uuid: str, scope: Scope, path: str) -> Item:
        key = scope.uuid_key(modality, uuid)
        entry = self._cache.get(key)
        if entry is not None and entry.media is not None:
            media = copy_tree(entry.media, path, self._images.files.limits)
        elif value is not None:
            media = self._decode(modality, value, scope, path)
        else:
            raise InputError(
                f"{path} is None, but its uuid is not in the media cache under this "
                "cache_salt and these mm_processor_kwargs; send the data again"
            )
        return Item(modality, media, key, path, has_uuid=True)

    def _check_same(
        self, twin: Item, first: object, second: object, scope: Scope, path: str
    ) -> None:
        keys = {self.by_content(twin.modality, value, scope, path).key for value in (first, second)}
        if len(keys) > 1:
            raise InputError(f"{twin.path} and {path} have one uuid, but they differ")

    def _decode(self, modality: str, value: object, scope: Scope, path: str) -> Any:
        if modality == "image":
            return self._images.decode(value, path)
        if modality == "audio":
            decoder = self._audio()
            stated = options_for("audio", scope.options).get("sampling_rate", decoder.rate)
            if stated != decoder.rate:
                raise InputError(
                    f"mm_processor_kwargs.sampling_rate is not the model's {decoder.rate}; "
                    f"give the rate of {path} as (samples, rate)"
                )
            return decoder.decode(value, path)
        takes_video = "video" in self._processor.placeholders
        video_processor = self._processor.parts["video"] if takes_video else None
        sampler = FrameSampler(video_processor, options_for("video", scope.options), path)
        return VideoDecoder(self._images).decode(value, path, sampler)

    def _audio(self) -> AudioDecoder:
        extractor = self._processor.parts["audio"]
        rate, window = int(extractor.sampling_rate), getattr(extractor, "n_samples", None)
        return AudioDecoder(self._images.files, rate, window / rate if window else None)


def _size(value: object) -> int:
    if is_tensor(value) or is_array(value):
        return int(value.nbytes)
    if isinstance(value, bytes):
        return len(value)
    if is_image(value):
        # Pillow keeps four bytes for each RGB pixel.
        return 4 * value.width * value.height
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 8
