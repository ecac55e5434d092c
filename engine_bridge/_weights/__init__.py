"""New weights for a running engine, from a module, pairs or a folder, one tensor at a time."""

from promptwire.engine_bridge._weights.sources import open_weights
from promptwire.engine_bridge._weights.weights import Weights, WeightSource

__all__ = ["WeightSource", "Weights", "open_weights"]
