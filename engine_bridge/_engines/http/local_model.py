"""The parts of the model that are loaded in this process, as the server engine uses them."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from promptwire.inputs._system import Tensor
from promptwire.preprocess._prepare import Pipeline

if TYPE_CHECKING:
    from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable

SAMPLE_TEXT = "The quick brown fox jumps over the lazy dog, and Paris is the capital of France."


class LocalModel:
    """The model's sizes, tokenizer and embedding table. Creating it may block."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._info = pipeline.model
        self._tokenizer = pipeline.tokenizer
        self.name = self._info.name
        self.vocab_size = self._info.vocab_size
        self.hidden_size = self._info.hidden_size
        self.takes_images = pipeline.may_take_media and "image" in pipeline.media.placeholders
        self.sample_text_ids = self.encode(SAMPLE_TEXT)
        self.sample_tokens = self._sample_tokens()
        """The text of some special ids and ordinary words, to compare with a server's."""

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def embed(self, token_ids: Sequence[int]) -> Tensor:
        """Read the ids' embeddings from the checkpoint, since no server returns them. Blocks."""
        return self._table.rows(token_ids)

    @cached_property
    def _table(self) -> "EmbeddingTable":
        import torch

        from promptwire.engine_bridge._engines.shared.checkpoint import EmbeddingTable

        return EmbeddingTable(self._info, torch.float32, {})

    def _sample_tokens(self) -> dict[int, str]:
        spread = range(0, self.vocab_size, max(1, self.vocab_size // 128))
        words = {token: self._tokenizer.decode([token]).strip() for token in spread}
        # Implementations decode bytes and spaces differently, but they all agree on letters.
        sample = {token: word for token, word in words.items() if word.isascii() and word.isalpha()}
        for token in (*sorted(self._tokenizer.special_ids)[:16], *self._info.eos_token_ids):
            if token < self.vocab_size:
                sample[token] = self.decode([token])
        return sample
