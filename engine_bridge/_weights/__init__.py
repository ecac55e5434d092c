"""New weights for a running engine, from a module, pairs or a folder, one tensor at a time."""

from promptwire.engine_bridge._weights.sources import open_weights
from promptwire.engine_bridge._weights.weights import INDEX_FILE, Weights, WeightSource, save_tensor

__all__ = ["INDEX_FILE", "WeightSource", "Weights", "open_weights", "save_tensor"]
