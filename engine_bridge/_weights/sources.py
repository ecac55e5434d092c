"""Reads the names and shapes of a caller's weights, and checks that each can be read."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from promptwire.engine_bridge._weights.weights import INDEX_FILE, Weights, save_tensor
from promptwire.inputs import InputError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_mapping, check_name, describe, join_path

if TYPE_CHECKING:
    from torch import Tensor


def open_weights(source: object, stack: ExitStack) -> Weights:
    """The caller's source as `Weights`, which can be read until `stack` closes. This blocks."""
    if isinstance(source, str | os.PathLike):
        weights = _from_folder(Path(source).absolute())
    else:
        import torch

        from promptwire.engine_bridge._weights.modules import from_module

        if isinstance(source, torch.nn.Module):
            weights = from_module(source)
        elif isinstance(source, Iterable):
            weights = _from_pairs(source.items() if isinstance(source, Mapping) else source, stack)
        else:
            raise InputError(
                "the weights must be a module, (name, tensor) pairs or a checkpoint's folder, "
                f"not {describe(source)}"
            )
    if not weights.shapes:
        raise InputError("the weights hold no tensor")
    return weights


def _from_folder(folder: Path) -> Weights:
    from safetensors import SafetensorError, safe_open

    if not folder.is_dir():
        raise InputError(f"{folder} is no folder; give one that save_pretrained wrote")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(
            f"{folder} holds an adapter and no model; pass the peft model itself, or use the "
            "folder as a request's lora_adapter"
        )
    files: dict[str, Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path in _checkpoint_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if name in files:
                        raise InputError(f"{name} is in both {files[name]} and {path}")
                    files[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read: {error}") from error
    return Weights(
        shapes=shapes, read=lambda name: _read(files[name], name), is_whole=True, folder=folder
    )


def _checkpoint_files(folder: Path) -> list[Path]:
    # As in transformers, the single file comes before an index.
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / INDEX_FILE).exists():
        path = f"the weight_map of {index}"
        document = check_mapping(parse(index.read_bytes(), str(index)), str(index))
        names = check_mapping(document.get("weight_map"), path)
        return sorted(
            {folder / check_name(file, join_path(path, name)) for name, file in names.items()}
        )
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise InputError(f"{folder} has no .safetensors file; pickled checkpoints are never read")


def _from_pairs(pairs: Iterable[object], stack: ExitStack) -> Weights:
    """Every pair must be checked before any is loaded, but an iterator can be read only once.

    So a tensor that an iterator makes waits in a temporary file, and not in memory. A parameter,
    or a tensor in a list or a dict, exists anyway.
    """
    import torch

    from promptwire.engine_bridge._weights.modules import check_tensor, unwrapped_name

    held: dict[str, Tensor | Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    folder: Path | None = None
    for i, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"weights[{i}] must be a (name, tensor) pair, not {describe(pair)}")
        name = unwrapped_name(check_name(pair[0], f"the name in weights[{i}]"))
        if name in held:
            raise InputError(f"the weights have {name} twice")
        held[name] = tensor = check_tensor(pair[1], name)
        shapes[name] = tuple(tensor.shape)
        if not isinstance(pairs, Collection) and not isinstance(tensor, torch.nn.Parameter):
            folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            held[name] = folder / save_tensor(folder, i, name, tensor)

    def read(name: str) -> Tensor:
        value = held[name]
        return _read(value, name) if isinstance(value, Path) else value.detach()

    return Weights(shapes=shapes, read=read, is_whole=False)


def _read(path: Path, name: str) -> Tensor:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
