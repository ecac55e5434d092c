"""What every HTTP protocol shares: limits, request checks, and in `_http/` the server itself.

Nothing here imports `promptwire.tgi`. A protocol adds its routes to a `_http.Server`, and the
caller that wants several protocols adds each of them. Only `_http/` needs the `serve` extra.
"""

from promptwire.server._limits import RequestLimits as RequestLimits
from promptwire.server._limits import TokenLimits as TokenLimits
from promptwire.server._schemas import read_schema as read_schema

__all__ = []
