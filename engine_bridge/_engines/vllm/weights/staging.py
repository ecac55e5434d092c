"""The temporary checkpoint through which new weights reach vLLM's processes, with no pickle.

It always holds the whole model. vLLM rebuilds each layer from the tensors that it is given, so of
a fused layer it would lose the parts that an update leaves out.
"""

import dataclasses
import functools
import itertools
import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.shared.checkpoint import (
    EmbeddingTable,
    build_skeleton,
    checkpoint_weights,
)
from promptwire.engine_bridge._weights import INDEX_FILE, Weights, open_weights, save_tensor
from promptwire.inputs import InputError, UnsupportedError


class StagedCheckpoint:
    """The latest weights, in a file for each tensor. Its methods block."""

    def __init__(self, setup: EngineSetup, dtype: torch.dtype) -> None:
        self._model = setup.preprocessor.model
        self._options = setup.options
        self._dtype = dtype
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._files: dict[str, str] = {}
        self._numbers = itertools.count()
        self._is_whole = False

    @property
    def folder(self) -> Path:
        if self._directory is None:
            self._directory = tempfile.TemporaryDirectory(
                prefix="promptwire-weights-", ignore_cleanup_errors=True
            )
        return Path(self._directory.name)

    def check(self, weights: Weights) -> None:
        with ExitStack() as stack:
            self._to_write(weights, stack)

    def write(self, weights: Weights) -> None:
        with ExitStack() as stack:
            for name, source in self._to_write(weights, stack).items():
                self._write_tensor(name, source.read(name))
        index = {"metadata": {}, "weight_map": self._files}
        (self.folder / INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
        self._is_whole = True

    def embedding_table(self) -> EmbeddingTable:
        """The table of the latest weights. It is read at its first use."""
        model = self._model
        if self._is_whole:
            model = dataclasses.replace(model, name=str(self.folder), revision=None)
        return EmbeddingTable(model, self._dtype, self._options)

    def delete(self) -> None:
        if self._directory is not None:
            self._directory.cleanup()

    def _to_write(self, weights: Weights, stack: ExitStack) -> Mapping[str, Weights]:
        """The source of each tensor that has to be written, by its name in a checkpoint."""
        given = checkpoint_weights(weights, self._skeleton)
        sources = dict.fromkeys(given.shapes, given)
        if self._is_whole or given.is_whole or sources.keys() >= self._all_names():
            return sources
        first = self._first_weights(stack)
        return dict.fromkeys(first.shapes, first) | sources

    def _write_tensor(self, name: str, tensor: torch.Tensor) -> None:
        # The old file may be mapped into memory, so it is deleted and not written over.
        old = self._files.get(name)
        self._files[name] = save_tensor(self.folder, next(self._numbers), name, tensor)
        if old is not None:
            (self.folder / old).unlink(missing_ok=True)

    def _all_names(self) -> set[str]:
        tensors = self._skeleton.state_dict()
        for tied in self._skeleton.all_tied_weights_keys:
            tensors.pop(tied, None)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        every = Weights(shapes=shapes, read=tensors.__getitem__, is_whole=False)
        return set(checkpoint_weights(every, self._skeleton).shapes)

    def _first_weights(self, stack: ExitStack) -> Weights:
        """The checkpoint that vLLM was started from."""
        try:
            config = cached_file(
                self._model.name,
                "config.json",
                revision=self._model.revision,
                cache_dir=self._options.get("download_dir"),
                token=self._options.get("hf_token"),
            )
            folder = Path(config).parent if config else self._model.name
            return checkpoint_weights(open_weights(folder, stack), self._skeleton)
        except (OSError, InputError) as error:
            raise UnsupportedError(
                f"vLLM loads only whole models, and the rest of {self._model.name} cannot be read "
                f"({error}); pass every tensor"
            ) from error

    @functools.cached_property
    def _skeleton(self) -> PreTrainedModel:
        return build_skeleton(self._model)
