"""vLLM's server, which needs two routes.

/v1/completions takes ids and embeddings, but silently drops images. /inference/v1/generate takes
images, but drops embeddings.
"""

from promptwire.engine_bridge._engines.http.servers.vllm.server import VllmServer

__all__ = ["VllmServer"]
