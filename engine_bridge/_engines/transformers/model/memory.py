"""How much memory a device has left, how much a token takes, and when it has run out."""

import contextlib
import re
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from promptwire.inputs import EngineError, InputError

_ASSUMED_FREE = 8 * 2**30  # where the system does not say
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate|not enough memory|alloc_failed")


class TooLargeError(InputError, EngineError):
    """A request does not fit in memory even alone. Either a smaller one or more memory helps."""


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has an error class of its own.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error).lower()))
    )


def free_bytes(device: torch.device) -> int:
    """What torch can still allocate on a device, counting what it has reserved but not used."""
    if device.type == "cpu":
        return _free_host_bytes()
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return _ASSUMED_FREE
    unused = backend.memory_reserved(device) - backend.memory_allocated(device)
    return int(backend.mem_get_info(device)[0] + unused)


def _free_host_bytes() -> int:
    free = _ASSUMED_FREE
    with contextlib.suppress(OSError, LookupError, ValueError):
        free = _table("/proc/meminfo")["MemAvailable:"] * 1024
        # A container's limit. Its file cache does not count as used, since that can be evicted.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_bytes())
        free = min(free, limit - _table("/sys/fs/cgroup/memory.stat")["anon"])
    return free


def _table(path: str) -> dict[str, int]:
    rows = map(str.split, Path(path).read_text(encoding="ascii").splitlines())
    return {row[0]: int(row[1]) for row in rows}


def kv_bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """An estimate, from a key and a value in every layer."""

    def size(name: str, default: int) -> int:
        value = None
        with contextlib.suppress(Exception):  # A config may refuse a size that differs by layer.
            value = getattr(config, name)
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    width = size("qk_head_dim", size("head_dim", size("hidden_size", heads) // heads))
    values = 2 * size("num_hidden_layers", 1) * size("num_key_value_heads", heads) * width
    return max(1, values) * dtype.itemsize
