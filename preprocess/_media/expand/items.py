"""Takes each item from the caller's value to its ids and tensors, through the cache."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from promptwire.inputs import InputError, Limits
from promptwire.inputs._system import is_array, is_image, is_tensor
from promptwire.inputs._values import copy_tree, join_path
from promptwire.preprocess._media.cache import ByteCache, Scope, has_content, serialise
from promptwire.preprocess._media.decode import Media, MediaDecoder
from promptwire.preprocess._media.expand.counting import Count, TokenCounter
from promptwire.preprocess._media.processor import Processed

_ENTRY_BYTES = 512


@dataclass(frozen=True)
class Item:
    """One decoded image, audio clip or video of a prompt, with its cache key."""

    modality: str
    media: Media
    """It shares no memory with the cache."""
    key: str
    scope: Scope
    path: str
    has_uuid: bool = False
    content: list[bytes] | None = None
    """For an image, the bytes that `key` is the hash of."""


@dataclass(frozen=True)
class Entry:
    """The cache's record of an item."""

    scope: str
    processed: Processed | None = None
    media: Media | None = None
    """Stored only under a uuid, since a later prompt may give the uuid without the data."""
    content: list[bytes] | None = None


class ItemStore:
    """The decoder and the processor of one model, with a cache in front of them."""

    def __init__(self, decoder: MediaDecoder, cache: ByteCache[Entry]) -> None:
        self._processor, self._decoder, self._cache = decoder.processor, decoder, cache
        self._limits = decoder.images.files.limits
        self._counter = TokenCounter(decoder.processor)
        self._keys_by_thumbnail: ByteCache[str] = ByteCache(2**22)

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
        first_with_uuid: dict[str, int] = {}
        size = 0
        # Items with data come first, so that one without can use the data of the same uuid.
        for i in sorted(range(len(values)), key=lambda i: values[i] is None):
            value, uuid = values[i], uuids[i] if uuids else None
            where = f"{join_path(path, 'multi_modal_data')}[{modality!r}][{i}]"
            if uuid is None:
                items[i] = self.by_content(modality, value, scope, where)
            elif (first := first_with_uuid.setdefault(uuid, i)) == i:
                items[i] = self._by_uuid(modality, value, uuid, scope, where)
            else:
                items[i] = replace(items[first], path=where)
                both = () if value is None else (values[first], value)
                if len({self.by_content(modality, each, scope, where).key for each in both}) > 1:
                    paths = f"{items[first].path} and {where}"
                    raise InputError(f"{paths} have one uuid, but they differ")
            size += byte_size(items[i].media)
            check_bytes(size, where, self._limits)
        if modality == "audio":
            self._decoder.warn_of_missing_rates(values)
        return [items[i] for i in range(len(values))]

    def by_content(self, modality: str, value: object, scope: Scope, path: str) -> Item:
        """Decode an item, and give it the hash of its content as its key."""
        media = self._decoder.decode(modality, value, scope, path)
        if isinstance(media, tuple):
            return Item(modality, media, scope.content_key(modality, media), scope, path)
        # Comparing an image with a cached one that has the same thumbnail is faster than hashing.
        thumbnail = scope.thumbnail_key(media)
        key = self._keys_by_thumbnail.get(thumbnail)
        entry = None if key is None else self._cache.get(key)
        content = None if entry is None else entry.content
        if key is None or content is None or not has_content(media, content):
            content = serialise(media)
            key = scope.image_key(content)
            self._keys_by_thumbnail.put(thumbnail, key, _ENTRY_BYTES)
        return Item(modality, media, key, scope, path, content=content)

    def reidentify(self, modality: str, value: object, key: str, scope: Scope, path: str) -> Item:
        """Decode an item of processed inputs.

        It keeps a key made from a uuid only if the cache holds the same content under that key.
        """
        item = self.by_content(modality, value, scope, path)
        entry = None if key == item.key else self._cache.get(key)
        if entry is None or entry.media is None or entry.scope != scope.name:
            return item
        is_same = scope.content_key(modality, entry.media) == item.key
        return replace(item, key=key, has_uuid=True, content=None) if is_same else item

    def count(self, items: Sequence[Item]) -> list[Count]:
        """What can be known of each item's ids and tensors without making the tensors."""
        cached = [self._cached(item)[1] or Processed(()) for item in items]
        new = [i.modality for i, known in zip(items, cached, strict=True) if known.tensors is None]
        # The tensors of one image are small, so a dry run would only slow the usual prompt down.
        may_run = new != ["image"]
        return [
            self._counter.count(item.modality, item.media, item.scope, item.path, may_run)
            if known.tensors is None
            else Count(known.ids, byte_size(known.tensors))
            for item, known in zip(items, cached, strict=True)
        ]

    def process(self, item: Item, with_tensors: bool, *, in_stats: bool = True) -> Processed:
        """The item's ids, and its tensors if asked for. Copy those: they belong to the cache."""
        entry, processed = self._cached(item)
        is_hit = processed is not None and (processed.tensors is not None or not with_tensors)
        if in_stats:
            self._cache.count(hit=is_hit)
        if processed is None or not is_hit:
            processed = self._run_processor(item, with_tensors)
            self._store(item, replace(entry, processed=processed, content=item.content))
        return processed

    def store_unprocessed(self, item: Item) -> None:
        """Cache an item under its uuid, if it has one, without processing it."""
        if item.has_uuid and self._cache.get(item.key) is None:
            self._store(item, Entry(item.scope.name))

    def _cached(self, item: Item) -> tuple[Entry, Processed | None]:
        entry = self._cache.get(item.key) or Entry(item.scope.name)
        # An entry without its media may be of another item that once had this uuid.
        return entry, None if item.has_uuid and entry.media is None else entry.processed

    def _run_processor(self, item: Item, with_tensors: bool) -> Processed:
        media, scope, path = item.media, item.scope, item.path
        if not with_tensors and item.modality not in self._processor.placeholders:
            return Processed(())
        if not with_tensors:
            count = self._counter.count(item.modality, media, scope, path, may_run=True)
            if count.ids:
                return Processed(count.ids)
        with _cpu_slots(os.getpid()):
            output = self._processor.process(item.modality, [media], scope.options, path)
            if is_image(media):
                return output
            # A tensor may share memory with an array, which the caller gets back.
            return replace(output, tensors=copy_tree(output.tensors, path))

    def _store(self, item: Item, entry: Entry) -> None:
        # A refused prompt leaves nothing in the cache, but must not unbind an earlier uuid.
        is_tentative = entry.media is None
        if item.has_uuid and entry.media is None:
            entry = replace(entry, media=copy_tree(item.media, item.path, self._limits))
        output = entry.processed or Processed(())
        values = [entry.media, entry.content, output.tensors, output.token_types]
        size = _ENTRY_BYTES + 8 * len(output.ids) + byte_size(values)
        self._cache.put(item.key, entry, size, tentative=is_tentative)

    def _by_uuid(self, modality: str, value: object, uuid: str, scope: Scope, path: str) -> Item:
        key = scope.uuid_key(modality, uuid)
        entry = self._cache.get(key)
        if entry is not None and entry.media is not None:
            media = copy_tree(entry.media, path, self._limits)
        elif value is not None:
            media = self._decoder.decode(modality, value, scope, path)
        else:
            raise InputError(
                f"{path} is None, but its uuid is not in the media cache under this "
                "cache_salt and these mm_processor_kwargs; send the data again"
            )
        return Item(modality, media, key, scope, path, has_uuid=True)


@cache
def _cpu_slots(process_id: int) -> threading.Semaphore:
    """A semaphore that lets only as many threads process media as there are cores.

    More would finish no sooner, and a thread that waits for a core while it holds the GIL stalls
    the others, including an event loop. Each process has its own semaphore, since the threads that
    held it do not exist in a forked child.
    """
    usable = getattr(os, "sched_getaffinity", None)
    return threading.Semaphore(len(usable(0)) if usable else os.cpu_count() or 1)


def check_bytes(size: int, path: str, limits: Limits) -> None:
    """Refuse a prompt whose media, up to the item at `path`, takes `size` bytes if too many."""
    if size > limits.max_tensor_bytes:
        raise InputError(
            f"with {path}, the prompt's media takes {size:,} bytes, but limits.max_tensor_bytes "
            f"is {limits.max_tensor_bytes:,}; send fewer or smaller items"
        )


def byte_size(value: object) -> int:
    if is_tensor(value) or is_array(value):
        return int(value.nbytes)
    if isinstance(value, bytes):
        return len(value)
    if is_image(value):
        # Pillow keeps four bytes for each RGB pixel.
        return 4 * value.width * value.height
    if isinstance(value, Mapping):
        return sum(map(byte_size, value.values()))
    return sum(map(byte_size, value)) if isinstance(value, list | tuple) else 8
