"""Tools for testing code that uses promptwire, and engines that are written for it.

`promptwire.testing.strategies` has Hypothesis strategies, and `promptwire.testing.conformance`
the suite for engines. Both need the `testing` extra.
"""

from promptwire.testing._scripted import ScriptedEngine, ScriptedReply

__all__ = ["ScriptedEngine", "ScriptedReply"]
