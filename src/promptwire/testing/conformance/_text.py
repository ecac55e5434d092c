"""The suite for a decoder-only text model."""

from promptwire.testing.conformance._lora import LoraTests
from promptwire.testing.conformance._parameters import ParameterTests
from promptwire.testing.conformance._prompts import PromptTests
from promptwire.testing.conformance._recovery import RecoveryTests
from promptwire.testing.conformance._sessions import SessionTests
from promptwire.testing.conformance._structured import StructuredOutputTests


class EngineConformance(
    PromptTests, ParameterTests, StructuredOutputTests, LoraTests, SessionTests, RecoveryTests
):
    """The suite for a decoder-only text model: prompts, parameters, sessions and recovery.

    The prompts were chosen so that on SmolLM2-135M-Instruct each parameter changes the reply.
    """
