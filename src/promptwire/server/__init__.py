"""What every HTTP protocol shares: limits, request checks, and in `_http/` the server itself.

Nothing here imports `promptwire.tgi`. A protocol adds its routes to a `_http.Server`, and the
caller that wants several protocols adds each of them. Only `_http/` needs the `serve` extra.
"""

from promptwire.server._limits import RequestLimits as RequestLimits
from promptwire.server._limits import TokenLimits as TokenLimits
from promptwire.server._openai import OpenAIRequest as OpenAIRequest
from promptwire.server._openai import error_body as error_body
from promptwire.server._openai import read_chat_request as read_chat_request
from promptwire.server._openai import read_completion_request as read_completion_request
from promptwire.server._openai import response_body as response_body
from promptwire.server._schemas import read_schema as read_schema

__all__ = []
