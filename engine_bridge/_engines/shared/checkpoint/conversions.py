"""How transformers renames, fuses and splits a checkpoint's tensors when it loads them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from promptwire.engine_bridge._weights import Weights


@dataclasses.dataclass
class Conversion:
    """Checkpoint tensors that become one or more of the model's. Most only change their name."""

    target: str
    """The model's name for the first result."""
    converter: WeightConverter | None
    patterns: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each source's name, with the converter's pattern that it matches."""

    def apply(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(next(iter(self.patterns)))}
        converter = copy.deepcopy(self.converter)  # It collects the tensors that it is given.
        for name, pattern in self.patterns.items():
            converter.add_tensor(self.target, name, pattern, partial(read, name))  # type: ignore[arg-type]  # It takes a function too.
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def find_conversions(names: Iterable[str], model: PreTrainedModel) -> list[Conversion]:
    """Group a checkpoint's names as `from_pretrained` does. An unknown name stays as it is."""
    own, prefix = model.state_dict(), model.base_model_prefix
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    found: dict[str, Conversion] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, own)
        if target not in own:
            target, pattern = rename_source_key(name, [], [], prefix, own)
        if pattern is None:
            found[name] = Conversion(target, None, {name: name})
        else:
            fused = found.setdefault(f"fused {target}", Conversion(target, by_pattern[pattern]))
            fused.patterns[name] = pattern
    return list(found.values())


def placeholder(shapes: Mapping[str, tuple[int, ...]], name: str) -> Tensor:
    """A tensor without values, on which a conversion gives its results' names and shapes."""
    return torch.empty(shapes[name], device="meta")


def converted_on_reading(
    shapes: Mapping[str, tuple[int, ...]], convert: Callable[[str], dict[str, Tensor]], whole: bool
) -> Weights:
    """`convert` gives a tensor and those that are made with it, which wait to be read next."""
    waiting: dict[str, Tensor] = {}

    def read(name: str) -> Tensor:
        if name not in waiting:
            waiting.clear()
            waiting.update(convert(name))
        return waiting.pop(name)

    return Weights(shapes=shapes, read=read, is_whole=whole)
