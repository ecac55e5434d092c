"""Finds the exact ids of an image or a video without making the model's tensors."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from PIL import Image

from promptwire.inputs import InputError
from promptwire.inputs._system import is_tensor
from promptwire.preprocess._media.cache import ByteCache, Scope
from promptwire.preprocess._media.decode import Media
from promptwire.preprocess._media.options import Options, options_for
from promptwire.preprocess._media.processor import ItemProcessor
from promptwire.preprocess._model import image_token_counter

_NO_PIXEL_WORK = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
_TRIAL_SIZES = ((97, 211), (1403, 590))


class Count(NamedTuple):
    """What is known of an item before it is processed."""

    ids: tuple[int, ...] = ()
    """Empty if only a full run of the processor can find them."""
    tensor_bytes: int = 0
    """The size that its tensors will have, or 0 if that is not known."""


class TokenCounter:
    """A cache of the ids for each size of image or video, for processors that have a token counter.

    Having a counter shows that a processor's ids do not depend on the pixels. But the counter
    gives a number and no ids, and some give a wrong one, so it is used only if it matches trial
    runs. Otherwise each new size gets a dry run of the processor, with the costly steps off.
    """

    def __init__(self, processor: ItemProcessor) -> None:
        self._processor = processor
        self._counter = image_token_counter(processor.reference)
        self._by_size: ByteCache[Count] = ByteCache(16 * 2**20)

    def count(self, modality: str, media: Media, scope: Scope, path: str, may_run: bool) -> Count:
        """Count an item. Without `may_run`, one that needs a dry run is left uncounted."""
        if self._counter is None or modality == "audio":
            return Count()
        # A video's metadata can appear in its ids, as timestamps.
        size = (media[0].shape, media[1]) if isinstance(media, tuple) else media.size
        key = f"{scope.name}{size}"
        count = self._by_size.get(key)
        if count is None:
            # In transformers 5.19, a counter writes its options into the defaults of its class.
            if isinstance(media, Image.Image) and not scope.options and self._counter_is_right:
                count = Count(self._counted(*media.size))
            if count is None or not count.ids:
                if not may_run:
                    return Count()
                count = self._dry_run(modality, media, scope.options, path)
            self._by_size.put(key, count, 8 * len(count.ids) + len(key) + 256)
        return count

    @cached_property
    def _counter_is_right(self) -> bool:
        return all(
            (counted := self._counted(*size))
            and counted == self._dry_run("image", Image.new("RGB", size), {}, "").ids
            for size in _TRIAL_SIZES
        )

    def _counted(self, width: int, height: int) -> tuple[int, ...]:
        # If the image is at fault, the run that follows reports it.
        with suppress(Exception):
            count = self._counter(height, width) if self._counter else 0
            return (self._processor.placeholders["image"][1],) * count
        return ()

    def _dry_run(self, modality: str, media: Media, options: Options, path: str) -> Count:
        quick = _NO_PIXEL_WORK | options_for(modality, options)
        with suppress(InputError):
            output = self._processor.process(modality, [media], quick, path)
            # Pixels stay 8-bit integers here, and the real run makes them 32-bit floats.
            sizes = (
                tensor.nbytes * (4 if tensor.dtype == torch.uint8 else 1)
                for tensor in filter(is_tensor, (output.tensors or {}).values())
            )
            return Count(output.ids, sum(sizes))
        return Count()
