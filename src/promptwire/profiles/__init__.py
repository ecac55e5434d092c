"""Model profiles: one class for a model family, with its defaults, variables and flags."""

import sys

from promptwire.inputs._system import needs_extra

with needs_extra("profiles", "A model profile"):
    from promptwire._config.settings import Generation
    from promptwire.profiles._lookup import find_profile
    from promptwire.profiles._profile import ModelProfile
    from promptwire.profiles._shipped import FlanT5, Gemma, MiniLM, SmolLM2, SmolVLM, Whisper

# Released pickles of a profile name this module.
sys.modules["promptwire.profiles._generation"] = sys.modules[Generation.__module__]

__all__ = [
    "FlanT5",
    "Gemma",
    "Generation",
    "MiniLM",
    "ModelProfile",
    "SmolLM2",
    "SmolVLM",
    "Whisper",
    "find_profile",
]
