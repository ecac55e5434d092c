"""Reads parts of a checkpoint without loading the model. Importing this loads torch."""

from promptwire.engine_bridge._engines.shared.checkpoint.embedding_table import EmbeddingTable
from promptwire.engine_bridge._engines.shared.checkpoint.skeleton import build_skeleton

__all__ = ["EmbeddingTable", "build_skeleton"]
