"""The one form in which an engine gets new weights."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, nn

WeightSource: TypeAlias = (
    "nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | str | os.PathLike[str]"
)

INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Named tensors that are read one at a time. Reading blocks, so do it off the event loop."""

    shapes: Mapping[str, tuple[int, ...]]
    """Each tensor's shape, by the name that its module or its checkpoint gives it."""
    read: Callable[[str], Tensor] = field(repr=False)
    """Gives one tensor, on any device. It may be the trainer's own, and must not be changed."""
    is_whole: bool
    """Whether the source is a whole model, so that a missing tensor is an error. Pairs are not."""
    folder: Path | None = None
    """The checkpoint's absolute path, if the caller gave a folder."""

    def items(self) -> Iterator[tuple[str, Tensor]]:
        """Each name with its tensor."""
        return ((name, self.read(name)) for name in self.shapes)

    def save(self, folder: Path) -> None:
        """Write the tensors as a safetensors checkpoint with no config, a file for each."""
        files = {
            name: save_tensor(folder, i, name, self.read(name))
            for i, name in enumerate(self.shapes)
        }
        index = {"metadata": {}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")


def save_tensor(folder: Path, number: int, name: str, tensor: Tensor) -> str:
    """Write one tensor to a file of its own, and return the file's name."""
    from safetensors.torch import save_file

    file_name = f"model-{number:05}.safetensors"
    save_file({name: tensor.detach().cpu().contiguous()}, folder / file_name, {"format": "pt"})
    return file_name
