"""The kinds of server. To add one, write a folder with a `Server` and add it to `KINDS`."""

from promptwire.engine_bridge._engines.http.servers.kinds import connect
from promptwire.engine_bridge._engines.http.servers.protocol import (
    CachingServer,
    Server,
    SleepingServer,
    WeightsServer,
)

__all__ = ["CachingServer", "Server", "SleepingServer", "WeightsServer", "connect"]
