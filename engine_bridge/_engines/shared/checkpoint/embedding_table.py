"""Reads a model's input embeddings from its checkpoint, without the other weights."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from promptwire.engine_bridge._engines.shared.checkpoint.skeleton import build_skeleton
from promptwire.inputs import UnsupportedError
from promptwire.inputs._json import parse
from promptwire.preprocess import ModelInfo

_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class EmbeddingTable:
    """A model's embedding table, which is read at first use.

    Ids go through the model's own embedding module, because some, such as Gemma's, scale the rows.
    Calls block, and may come from any thread.
    """

    def __init__(self, model: ModelInfo, dtype: torch.dtype, options: Mapping[str, Any]) -> None:
        self._model = model
        self._dtype = dtype
        self._options = options
        self._lock = threading.Lock()
        self._loaded: tuple[torch.nn.Embedding, torch.Tensor] | None = None

    def rows(self, token_ids: Sequence[int]) -> torch.Tensor:
        with self._lock, torch.no_grad():
            module, table = self._loaded = self._loaded or self._load()
            # The module sees only the chosen rows, so the table is never cast as a whole.
            chosen = table[torch.tensor(token_ids, dtype=torch.long)].to(self._dtype)
            module.weight = torch.nn.Parameter(chosen, requires_grad=False)
            rows: torch.Tensor = module(torch.arange(len(chosen)))
        return rows

    def _load(self) -> tuple[torch.nn.Embedding, torch.Tensor]:
        skeleton = build_skeleton(self._model)
        module = skeleton.get_input_embeddings()
        if not isinstance(module, torch.nn.Embedding) or len(list(module.parameters())) != 1:
            raise self._unsupported("its input embeddings are more than one table")
        table = self._read(_names(skeleton, module))
        if table.shape != module.weight.shape or table.dtype not in _PLAIN_DTYPES:
            raise self._unsupported(
                "its table is quantized, or has another shape than its config says"
            )
        # A scale is a buffer that no checkpoint holds: the model's initialiser sets it.
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, torch.full_like(buffer, torch.nan, device="cpu"))
        skeleton._init_weights(module)
        if any(buffer.isnan().any() for buffer in module.buffers()):
            raise self._unsupported(
                "its embeddings are scaled in a way that only the whole model knows"
            )
        module.padding_idx = None
        return module, table

    def _read(self, names: Sequence[str]) -> torch.Tensor:
        if whole := self._file(SAFE_WEIGHTS_NAME):
            with safe_open(whole, framework="pt") as file:
                shards = dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        elif index := self._file(SAFE_WEIGHTS_INDEX_NAME):
            shards = parse(Path(index).read_bytes(), index)["weight_map"]
        else:
            raise self._unsupported("it has no safetensors checkpoint")
        key = next(filter(None, (_stored_name(name, shards) for name in names)), None)
        if key is None or (shard := self._file(shards[key])) is None:
            raise self._unsupported(f"its checkpoint has no {names[0]}")
        with safe_open(shard, framework="pt") as file:
            table: torch.Tensor = file.get_tensor(key)
        return table

    def _file(self, name: str) -> str | None:
        try:
            return cached_file(
                self._model.name,
                name,
                revision=self._model.revision,
                cache_dir=self._options.get("download_dir"),
                token=self._options.get("hf_token"),
            )
        except OSError:
            return None

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"embed cannot read {self._model.name} beside vLLM: {reason}; "
            'open the model with engine="transformers"'
        )


def _names(skeleton: PreTrainedModel, module: torch.nn.Embedding) -> list[str]:
    """The table's names: its own first, then those of the weights that are tied to it."""
    own = [f"{name}.weight" for name, other in skeleton.named_modules() if other is module]
    tied = skeleton.all_tied_weights_keys
    return own + [
        name for pair in tied.items() if own[0] in pair for name in pair if name != own[0]
    ]


def _stored_name(name: str, stored: Iterable[str]) -> str | None:
    """The checkpoint's key for a weight. Old checkpoints nest the same modules in another order."""
    parts = name.split(".")
    distances = {
        key: len(set(key.split(".")) ^ set(parts))
        for key in stored
        if key.split(".")[-2:] == parts[-2:]
    }
    if name in distances:
        return name
    nearest = [key for key, distance in distances.items() if distance == min(distances.values())]
    return nearest[0] if len(nearest) == 1 else None
