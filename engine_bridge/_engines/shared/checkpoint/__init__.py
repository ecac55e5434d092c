"""Reads and checks a checkpoint without loading the model. Importing this loads torch."""

from promptwire.engine_bridge._engines.shared.checkpoint.embedding_table import EmbeddingTable
from promptwire.engine_bridge._engines.shared.checkpoint.skeleton import build_skeleton
from promptwire.engine_bridge._engines.shared.checkpoint.weight_names import (
    checkpoint_weights,
    match_weights,
)

__all__ = ["EmbeddingTable", "build_skeleton", "checkpoint_weights", "match_weights"]
