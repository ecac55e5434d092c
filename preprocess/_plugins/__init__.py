"""Plugins that turn a `DataPrompt`'s data into a prompt, and a result back into data."""

from promptwire.preprocess._plugins.protocol import IOProcessor
from promptwire.preprocess._plugins.registry import FinalPrompt, PluginRegistry, ResolvedPlugin

__all__ = ["FinalPrompt", "IOProcessor", "PluginRegistry", "ResolvedPlugin"]
