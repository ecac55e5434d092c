"""The HTTP server that protocols add their routes to. Importing this needs the `serve` extra."""

from promptwire.server._http.app import Server
from promptwire.server._http.listener import bound_socket, serve_until_signal, serving, url_of
from promptwire.server._http.responses import EventStream, HttpError, json_response, unless_hung_up

__all__ = [
    "EventStream",
    "HttpError",
    "Server",
    "bound_socket",
    "json_response",
    "serve_until_signal",
    "serving",
    "unless_hung_up",
    "url_of",
]
