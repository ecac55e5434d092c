"""The Text Generation Inference (TGI) protocol over any bridge, with or without a server."""

from promptwire.server import RequestLimits
from promptwire.tgi._api import add_routes as add_routes
from promptwire.tgi._api import create_app, text_generation
from promptwire.tgi._shapes import GenerateResponse, StreamResponse

__all__ = ["GenerateResponse", "RequestLimits", "StreamResponse", "create_app", "text_generation"]
