"""OpenAI's routes over any bridge, the recording of trajectories, and what all protocols share.

Nothing here imports `promptwire.tgi`. A protocol adds its routes to a `_http.Server`, and the
caller that wants several protocols adds each of them. Only `_http/` and `_routes.py` need the
`serve` extra.
"""

from promptwire.server._api import Endpoint, serve
from promptwire.server._api import add_openai_routes as add_openai_routes
from promptwire.server._limits import RequestLimits
from promptwire.server._limits import TokenLimits as TokenLimits
from promptwire.server._limits import without_truncation_advice as without_truncation_advice
from promptwire.server._openai import OpenAIRequest as OpenAIRequest
from promptwire.server._openai import error_body as error_body
from promptwire.server._openai import read_chat_request as read_chat_request
from promptwire.server._openai import read_completion_request as read_completion_request
from promptwire.server._openai import response_body as response_body
from promptwire.server._recording import DEFAULT_RECORD_MEMORY as DEFAULT_RECORD_MEMORY
from promptwire.server._recording import Recorder as Recorder
from promptwire.server._recording import Trajectory, load_trajectories
from promptwire.server._schemas import read_schema as read_schema

__all__ = ["Endpoint", "RequestLimits", "Trajectory", "load_trajectories", "serve"]
