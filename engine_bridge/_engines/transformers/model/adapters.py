"""LoRA adapters. Each runs on a copy of the model that shares the original's weights."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from promptwire.engine_bridge._engines.transformers.model.borrowed import BorrowedModel
from promptwire.engine_bridge._engines.transformers.model.internals import (
    Model,
    forward_hooks,
    offload_hook,
)
from promptwire.engine_bridge._engines.transformers.model.memory import is_out_of_memory
from promptwire.engine_bridge._engines.transformers.model.network import Network, devices_of
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._system import needs_extra

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_MAX_LOADED = 8


@dataclasses.dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path
    stamp: tuple[tuple[int, int], ...]
    """The files' modification times and sizes, which change when the adapter is saved again."""


def find_adapter(name: str) -> AdapterFiles:
    """Find an adapter's files in a folder, or download them from a hub repository."""
    with needs_extra("lora", "A LoRA adapter"):
        import peft  # noqa: F401  (slow, so it is imported here and not on the worker's thread)
    from transformers.utils.hub import cached_file

    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            cached_file(name, _CONFIG)
            folder = Path(cached_file(name, _WEIGHTS) or "").parent
        stats = [(folder / file).stat() for file in (_CONFIG, _WEIGHTS)]
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"lora_adapter {name!r} is not a folder or hub repository with {_CONFIG} and {_WEIGHTS}"
        ) from error
    return AdapterFiles(name, folder.resolve(), tuple((s.st_mtime_ns, s.st_size) for s in stats))


class Adapters:
    """An LRU cache of models with an adapter applied. The worker thread loads them."""

    def __init__(self, borrowed: BorrowedModel) -> None:
        self._borrowed = borrowed
        self._loaded: OrderedDict[str, Network] = OrderedDict()

    def network(self, base: Network, files: AdapterFiles) -> Network:
        """The base model with this adapter, reloaded if either has changed."""
        identity = repr((files.folder, files.stamp, self._borrowed.version()))
        if identity not in self._loaded:
            self._loaded[identity] = Network(_adapted(base.model, files), identity)
        self._loaded.move_to_end(identity)
        if len(self._loaded) > _MAX_LOADED:
            self._loaded.popitem(last=False)
        return self._loaded[identity]

    def clear(self) -> None:
        self._loaded.clear()


def _adapted(model: Model, files: AdapterFiles) -> Model:
    import peft
    from safetensors.torch import load

    if getattr(model, "peft_config", None):
        raise UnsupportedError("lora_adapter cannot be added to a model that has adapters already")
    path = f"lora_adapter {files.name!r}"
    try:
        config = peft.PeftConfig.from_pretrained(str(files.folder))
        if not isinstance(config, peft.LoraConfig) or config.alora_invocation_tokens:
            raise UnsupportedError(f"{path} is not a plain LoRA adapter")
        # Read whole, since a mapped file would change under us when a trainer saves over it.
        weights = load((files.folder / _WEIGHTS).read_bytes())
        config.inference_mode = True
        copied = _copy_sharing_weights(model)
        with _offloaded_weights_on_device(copied) as is_offloaded:
            # The other kinds of tensor replace or read a weight, which is not there between calls.
            if is_offloaded and not all(".lora_A." in key or ".lora_B." in key for key in weights):
                raise UnsupportedError(
                    f"{path} has more than LoRA matrices for linear layers, "
                    "so it needs a device_map that offloads nothing"
                )
            tuned = peft.PeftModel(copied, config, low_cpu_mem_usage=True)
            # With low_cpu_mem_usage peft assigns tensors, and never writes into the shared ones.
            result: Any = peft.set_peft_model_state_dict(tuned, weights, low_cpu_mem_usage=True)
    except UnsupportedError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"{path} does not load on this model: {cause}") from error
    # peft accepts unexpected and missing weights, and would run with part of the adapter.
    empty = [key for key, weight in tuned.named_parameters() if weight.is_meta and "lora_" in key]
    if wrong := [*result.unexpected_keys, *empty]:
        raise InputError(f"{path} does not fit this model: {wrong[0]} has no counterpart")
    return tuned.get_base_model().eval()


@contextmanager
def _offloaded_weights_on_device(model: Model) -> Iterator[bool]:
    """Stand in for the weights on the meta device, since peft puts an adapter where they are."""
    offloaded = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.is_meta
    ]
    for module, name, weight in offloaded:
        empty = torch.zeros((), dtype=weight.dtype, device=devices_of(model)[0])
        setattr(module, name, torch.nn.Parameter(empty.expand(weight.shape), False))
    yield bool(offloaded)
    for module, name, weight in offloaded:
        setattr(module, name, weight)


def _copy_sharing_weights(model: Model) -> Model:
    """Copy the modules and parameter objects, but share the model's storage and hooks."""
    shared: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        plain = type(weight) is torch.nn.Parameter  # A quantized one is frozen already.
        shared[id(weight)] = torch.nn.Parameter(weight.detach(), False) if plain else weight
    for module in model.modules():
        hooks = (*forward_hooks(module).values(), offload_hook(module))
        shared |= {id(hook): hook for hook in hooks}
    return copy.deepcopy(model, shared)
