"""An image's exact ids without its tensors, for engines that process images themselves."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from PIL import Image

from promptwire.inputs import InputError
from promptwire.preprocess._media.cache import ByteCache
from promptwire.preprocess._media.identity import Scope
from promptwire.preprocess._media.options import options_for
from promptwire.preprocess._media.processor import ItemProcessor

_NO_PIXEL_WORK = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
_TRIAL_SIZES = ((97, 211), (1403, 590))
_MEMORY_BYTES = 16 * 2**20


class TokenCounter:
    """Works for processors that have a counter, which says that only an image's size matters.

    That counter gives a number and no ids, and some give a wrong one. So it is used only where
    it matches trial runs. Otherwise each new size gets a run with the costly steps turned off.
    """

    def __init__(self, processor: ItemProcessor) -> None:
        self._processor = processor
        self._counter: Any = getattr(processor.reference, "_get_num_multimodal_tokens", None)
        self._by_size: ByteCache[tuple[int, ...]] = ByteCache(_MEMORY_BYTES)

    def ids(self, image: Image.Image, scope: Scope, path: str) -> tuple[int, ...] | None:
        """`None` if only the full run can tell."""
        if self._counter is None:
            return None
        key = scope.size_key(image.size)
        ids = self._by_size.get(key)
        if ids is None:
            # In transformers 5.19, a counter writes its options into the defaults of its class.
            if not scope.options and self._is_right:
                ids = self._counted(image.size)
            ids = ids or self._dry_run(image, scope.options, path)
            if ids is not None:
                self._by_size.put(key, ids, 8 * len(ids) + 256)
        return ids

    @cached_property
    def _is_right(self) -> bool:
        return all(
            (counted := self._counted(size)) is not None
            and counted == self._dry_run(Image.new("RGB", size), {}, "")
            for size in _TRIAL_SIZES
        )

    def _counted(self, size: tuple[int, int]) -> tuple[int, ...] | None:
        try:
            count = int(self._counter(image_sizes=[size[::-1]]).num_image_tokens[0])
        except Exception:
            # If the fault is the image's, the run that follows names it.
            return None
        return (self._processor.placeholders["image"][1],) * count

    def _dry_run(
        self, image: Image.Image, options: Mapping[str, Any], path: str
    ) -> tuple[int, ...] | None:
        quick = _NO_PIXEL_WORK | options_for("image", options)
        with suppress(InputError):
            return self._processor.process("image", [image], quick, path).ids
        return None
