"""The base class of the suites, and the comparison of a reply with the reference model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import pytest
import torch

from promptwire.engine_bridge import Bridge, LogprobsMode, Result
from promptwire.inputs import SamplingParams, UnsupportedError
from promptwire.testing.conformance._reference import Reference, load_reference

PROMPT = "The capital of France is"
OPEN_PROMPT = "Yesterday I saw a"
# Longer than a block of any cache that we know.
LONG_TEXT = " ".join(f"Line {i} is a line." for i in range(20))


def declares(bridge: Bridge, *names: str) -> bool:
    """Whether the engine declares all of these features and parameters."""
    return {*bridge.capabilities.features, *bridge.capabilities.parameters}.issuperset(names)


def refused_unless_declared(
    bridge: Bridge, *names: str, match: str | None = None
) -> AbstractContextManager[object]:
    """A block that must pass if the engine declares all of `names`, and be refused otherwise."""
    if declares(bridge, *names):
        return nullcontext()
    return pytest.raises(UnsupportedError, match=match)


def greedy(bridge: Bridge, max_tokens: int = 6, **fields: Any) -> SamplingParams:
    """Greedy parameters, with logprobs where the engine has them."""
    logprobs = 0 if declares(bridge, "logprobs") else None
    return SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=logprobs).replace(**fields)


class Suite:
    """The base of every suite. It needs a `bridge` fixture, on the engine under test."""

    tolerance: ClassVar[float] = 1e-3
    """The largest allowed difference between a logprob and that of transformers."""
    reference_model: ClassVar[str | None] = None
    """The name or folder of the reference, if it is not the bridge's own model."""
    _auto_class: ClassVar[str] = "AutoModelForCausalLM"
    _logprobs_mode: LogprobsMode = "raw"

    @pytest.fixture(autouse=True)
    def _read_logprobs_mode(self, request: pytest.FixtureRequest) -> None:
        if "bridge" in request.fixturenames:
            self._logprobs_mode = request.getfixturevalue("bridge").capabilities.logprobs_mode

    @pytest.fixture
    def reference(self, bridge: Bridge) -> Reference:
        name = self.reference_model or bridge.preprocessor.model.name
        return load_reference(name, self._auto_class)

    def assert_close(self, actual: object, expected: object) -> None:
        assert actual == pytest.approx(expected, abs=self.tolerance)

    def assert_greedy(
        self, result: Result, logits: torch.Tensor, scores: torch.Tensor | None = None
    ) -> None:
        """Assert that each id has the best score, and the logprob of the engine's mode."""
        scores = logits if scores is None else scores
        self.assert_best(result.token_ids, scores)
        if result.logprobs is not None:
            logprobs = (logits if self._logprobs_mode == "raw" else scores).log_softmax(-1)
            self.assert_close(result.logprobs, picked(logprobs, result.token_ids).tolist())

    def assert_best(self, ids: Sequence[int], scores: torch.Tensor) -> None:
        """Assert that each id has the best score of its step, up to the tolerance."""
        assert len(ids) == len(scores) > 0
        behind = scores.max(-1).values - picked(scores, ids)
        assert behind.max() <= 2 * self.tolerance, (
            f"the reply is {ids}, but at each step the best id was {scores.argmax(-1).tolist()}"
        )

    def assert_continues(self, result: Result, prompt: list[int], reference: Reference) -> None:
        """Assert that the result is the reference model's greedy reply to `prompt`."""
        self.assert_greedy(result, *reference.logits(prompt, [result.token_ids]))


def picked(rows: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
    """For each row, the entry at that row's id."""
    return rows[range(len(ids)), list(ids)]
