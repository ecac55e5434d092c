"""The async and blocking bridges, their options and their life cycle."""

from promptwire.engine_bridge._bridge.async_bridge import AsyncBridge
from promptwire.engine_bridge._bridge.blocking import Bridge, Session
from promptwire.engine_bridge._bridge.options import BridgeOptions

__all__ = ["AsyncBridge", "Bridge", "BridgeOptions", "Session"]
