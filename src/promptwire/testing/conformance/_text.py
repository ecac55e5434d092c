"""The suite for a decoder-only text model."""

from promptwire.testing.conformance._forms import FormTests
from promptwire.testing.conformance._lora import LoraTests
from promptwire.testing.conformance._parameters import ParameterTests
from promptwire.testing.conformance._prompts import PromptTests
from promptwire.testing.conformance._recovery import RecoveryTests
from promptwire.testing.conformance._sessions import SessionTests


class EngineConformance(
    PromptTests, ParameterTests, FormTests, LoraTests, SessionTests, RecoveryTests
):
    """Prompts, parameters, sessions and recovery, on a decoder-only text model.

    The prompts were chosen so that on SmolLM2-135M-Instruct each parameter changes the reply.
    """
