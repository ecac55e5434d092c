"""The parts of the model that are loaded in this process, as the server engine uses them."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from promptwire.engine_bridge._protocol import LogprobsMode
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._system import Tensor
from promptwire.preprocess import ModelInfo
from promptwire.preprocess._prepare import Pipeline

if TYPE_CHECKING:
    from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable

SAMPLE_TEXT = "The quick brown fox jumps over the lazy dog, and Paris is the capital of France."


class LocalModel:
    """The model's sizes, tokenizer and embedding table. Creating it may block."""

    def __init__(self, pipeline: Pipeline, logprobs_mode: LogprobsMode = "raw") -> None:
        self._info = pipeline.model
        self._tokenizer = pipeline.tokenizer
        self.name = self._info.name
        self.vocab_size = self._info.vocab_size
        self.hidden_size = self._info.hidden_size
        self.end_ids = self._info.eos_token_ids
        self.logprobs_mode = logprobs_mode
        """The mode that the bridge asked for, for a server that can give either."""
        self.takes_images = "image" in pipeline.modalities
        text_config = self._info.config.get_text_config()
        self.has_per_layer_embeddings = bool(getattr(text_config, "hidden_size_per_layer_input", 0))
        self.has_tied_head = any(
            getattr(c, "tie_word_embeddings", False) for c in (self._info.config, text_config)
        )
        self.table: EmbeddingTable | None = None
        self.is_checkpoint_outdated = False
        """Whether a server had been given other weights before this bridge was opened."""
        self.sample_text_ids = self.encode(SAMPLE_TEXT)
        self.sample_tokens = self._sample_tokens()
        """The text of some special ids and ordinary words, to compare with a server's."""

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def embed(self, token_ids: Sequence[int]) -> Tensor:
        """Read the ids' embeddings from the checkpoint, since no server returns them. Blocks."""
        if self.table is None:
            if self.is_checkpoint_outdated:
                raise UnsupportedError(
                    "the server's weights were updated before this bridge was opened, so its "
                    "embeddings are unknown here; call update_weights with their folder"
                )
            self.table = _table_of(self._info)
        return self.table.rows(token_ids)

    def check_weights(self, weights: Weights) -> None:
        """Check that a folder is a checkpoint of this model, which a server can load. Blocks."""
        from promptwire.engine_bridge._engines.shared.checkpoint import (
            build_skeleton,
            checkpoint_weights,
        )

        expected = checkpoint_weights(weights, build_skeleton(self._info)).shapes
        for name, shape in expected.items():
            if weights.shapes.get(name) != shape:
                raise InputError(
                    f"{weights.folder} has no {name} in the form that a server reads; "
                    "write the folder with save_pretrained"
                )

    def read_table(self, folder: Path) -> "EmbeddingTable":
        """A checkpoint's table, read now because the folder may be deleted later. Blocks."""
        table = _table_of(dataclasses.replace(self._info, name=str(folder), revision=None))
        with suppress(UnsupportedError):  # `embed` raises this again, if it is ever called.
            table.rows([0])
        return table

    def _sample_tokens(self) -> dict[int, str]:
        spread = range(0, self.vocab_size, max(1, self.vocab_size // 128))
        words = {token: self._tokenizer.decode([token]).strip() for token in spread}
        # Implementations decode bytes and spaces differently, but they all agree on letters.
        sample = {token: word for token, word in words.items() if word.isascii() and word.isalpha()}
        for token in (*sorted(self._tokenizer.special_ids)[:16], *self._info.eos_token_ids):
            if token < self.vocab_size:
                sample[token] = self.decode([token])
        return sample


def _table_of(model: ModelInfo) -> "EmbeddingTable":
    import torch

    from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable

    return EmbeddingTable(model, torch.float32, {})
