"""The arguments that vLLM is started with. Importing this imports vLLM."""

from promptwire.engine_bridge._engines.vllm.options.arguments import engine_arguments
from promptwire.engine_bridge._engines.vllm.options.model_defaults import embeds_obstacle

__all__ = ["embeds_obstacle", "engine_arguments"]
