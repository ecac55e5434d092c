"""The kinds of server. To add one, write a folder with a `Server` and add it to `KINDS`."""

from promptwire.engine_bridge._engines.http.servers.kinds import Server, connect

__all__ = ["Server", "connect"]
