"""Finds an image's exact ids without making its tensors, for engines that make their own."""

from contextlib import suppress
from functools import cached_property

from PIL import Image

from promptwire.inputs import InputError
from promptwire.preprocess._media.cache import ByteCache, Scope
from promptwire.preprocess._media.options import Options, options_for
from promptwire.preprocess._media.processor import ItemProcessor
from promptwire.preprocess._model import image_token_counter

_Ids = tuple[int, ...]
_NO_PIXEL_WORK = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
_TRIAL_SIZES = ((97, 211), (1403, 590))


class TokenCounter:
    """A cache of the ids for each image size, for processors that have a token counter.

    Having a counter shows that a processor's ids depend only on an image's size. But the counter
    gives a number and no ids, and some give a wrong one, so it is used only if it matches trial
    runs. Otherwise each new size gets a dry run of the processor, with the costly steps off.
    """

    def __init__(self, processor: ItemProcessor) -> None:
        self._processor = processor
        self._counter = image_token_counter(processor.reference)
        self._by_size: ByteCache[_Ids] = ByteCache(16 * 2**20)

    def ids(self, image: Image.Image, scope: Scope, path: str) -> _Ids | None:
        """The image's ids, or `None` if only a full run of the processor can find them."""
        if self._counter is None:
            return None
        key = f"{scope.name}{image.size}"
        ids = self._by_size.get(key)
        if ids is None:
            # In transformers 5.19, a counter writes its options into the defaults of its class.
            if not scope.options and self._counter_is_right:
                ids = self._counted(image.size)
            ids = ids or self._dry_run(image, scope.options, path)
            if ids is not None:
                self._by_size.put(key, ids, 8 * len(ids) + 256)
        return ids

    @cached_property
    def _counter_is_right(self) -> bool:
        return all(
            (counted := self._counted(size)) is not None
            and counted == self._dry_run(Image.new("RGB", size), {}, "")
            for size in _TRIAL_SIZES
        )

    def _counted(self, size: tuple[int, int]) -> _Ids | None:
        # If the image is at fault, the run that follows reports it.
        with suppress(Exception):
            count = self._counter(size[1], size[0]) if self._counter else 0
            return (self._processor.placeholders["image"][1],) * count
        return None

    def _dry_run(self, image: Image.Image, options: Options, path: str) -> _Ids | None:
        quick = _NO_PIXEL_WORK | options_for("image", options)
        with suppress(InputError):
            return self._processor.process("image", [image], quick, path).ids
        return None
