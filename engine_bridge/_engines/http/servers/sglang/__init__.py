"""SGLang's server, through /generate.

Its sampler differs from ours in its stop rules, its filters and its logprobs. `plan.py` decides how
a request gets our meaning or refuses it, and `generation.py` carries that out.
"""

from promptwire.engine_bridge._engines.http.servers.sglang.server import SglangServer

__all__ = ["SglangServer"]
