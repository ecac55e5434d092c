"""llama.cpp's server, through its /completion route.

The server has no stop ids, `min_tokens` or bad words, and it always stops at its own end tokens. So
a reply is generated in subrequests. Each continues from all the ids so far, using the server's
prompt cache, and ends when the set of banned ids changes.
"""

from promptwire.engine_bridge._engines.http.servers.llama_cpp.server import LlamaCppServer

__all__ = ["LlamaCppServer"]
