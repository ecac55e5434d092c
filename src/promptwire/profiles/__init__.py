"""Model profiles: one class for a model family, with its defaults, variables and flags."""

from promptwire.inputs._system import needs_extra

with needs_extra("profiles", "A model profile"):
    from promptwire.profiles._generation import Generation
    from promptwire.profiles._lookup import find_profile
    from promptwire.profiles._profile import ModelProfile
    from promptwire.profiles._shipped import FlanT5, Gemma, MiniLM, SmolLM2, SmolVLM, Whisper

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
