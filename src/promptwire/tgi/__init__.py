"""The Text Generation Inference (TGI) protocol over any bridge, with or without a server."""

from promptwire.tgi._api import create_app, text_generation
from promptwire.tgi._limits import RequestLimits
from promptwire.tgi._shapes import GenerateResponse, StreamResponse

__all__ = ["GenerateResponse", "RequestLimits", "StreamResponse", "create_app", "text_generation"]
