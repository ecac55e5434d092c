"""New weights for a running vLLM, and the other calls that pause it."""

from promptwire.engine_bridge._engines.vllm.weights.control import WeightControl, update_obstacle

__all__ = ["WeightControl", "update_obstacle"]
