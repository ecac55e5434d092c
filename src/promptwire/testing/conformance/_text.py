"""The suite for a decoder-only text model."""

from promptwire.testing.conformance._logprobs import LogprobTests
from promptwire.testing.conformance._lora import LoraTests
from promptwire.testing.conformance._parameters import ParameterTests
from promptwire.testing.conformance._prompts import PromptTests
from promptwire.testing.conformance._recovery import RecoveryTests
from promptwire.testing.conformance._rollouts import RolloutTests
from promptwire.testing.conformance._sessions import SessionTests
from promptwire.testing.conformance._structured import StructuredOutputTests
from promptwire.testing.conformance._weights import WeightsTests


class EngineConformance(
    # pytest runs the last base first, so a failed update cannot spoil the other tests.
    WeightsTests,
    PromptTests,
    ParameterTests,
    LogprobTests,
    StructuredOutputTests,
    LoraTests,
    RolloutTests,
    SessionTests,
    RecoveryTests,
):
    """The suite for a decoder-only text model: prompts, parameters, sessions, weights, recovery.

    The prompts were chosen so that on SmolLM2-135M-Instruct each parameter changes the reply.
    """
