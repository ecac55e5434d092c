"""Plugins that turn a `DataPrompt`'s data into a prompt, and a result back into data."""

from typing import TYPE_CHECKING

from promptwire.preprocess._plugins.protocol import IOProcessor
from promptwire.preprocess._plugins.registry import FinalPrompt, PluginRegistry, ResolvedPlugin

if TYPE_CHECKING:
    from promptwire.preprocess._plugins.openai_chat import OpenAIChatFormat

__all__ = ["FinalPrompt", "IOProcessor", "OpenAIChatFormat", "PluginRegistry", "ResolvedPlugin"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # It imports the chat code, which `import promptwire` must not load.
        if name == "OpenAIChatFormat":
            from promptwire.preprocess._plugins.openai_chat import OpenAIChatFormat

            return OpenAIChatFormat
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
