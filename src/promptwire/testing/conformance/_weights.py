"""Tests of new weights, sleep and cache resets. Each leaves the engine on its first weights."""

import copy
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import (
    LONG_TEXT,
    PROMPT,
    Suite,
    declares,
    greedy,
    refused_unless_declared,
)


def _with_other_weights(reference: Reference) -> Reference:
    changed = copy.copy(reference)
    changed.model = copy.deepcopy(reference.model)
    for weight in changed.model.parameters():
        if weight.ndim > 1:
            weight.mul_(0.8)
    return changed


class WeightsTests(Suite):
    @pytest.fixture
    def weights_folder(self, tmp_path: Path) -> Iterator[Path]:
        """Where the suite saves weights. Override this for a server that cannot read there."""
        yield tmp_path / "weights"
        shutil.rmtree(tmp_path / "weights", ignore_errors=True)

    def test_each_id_comes_from_the_weights_that_its_version_names(
        self, bridge: Bridge, reference: Reference, weights_folder: Path
    ) -> None:
        if not declares(bridge, "update_weights"):
            with pytest.raises(UnsupportedError, match="weights"):
                bridge.update_weights(weights_folder)
            return
        changed, old_version = _with_other_weights(reference), bridge.policy_version
        reference.model.save_pretrained(weights_folder / "first")
        changed.model.save_pretrained(weights_folder / "changed")
        prompt, session = reference.encode(PROMPT), bridge.session()
        session.complete(LONG_TEXT, greedy(bridge, 1))
        running = bridge.generate(prompt, greedy(bridge, 12, ignore_eos=True))
        deltas = [next(running)]
        try:
            bridge.update_weights(weights_folder / "changed", version="changed")
            deltas += running
            # The engine has this context in its cache, as the first weights computed it.
            result = session.complete(" And then", greedy(bridge, 2, ignore_eos=True))
        finally:
            running.close()
            bridge.update_weights(weights_folder / "first")

        self.assert_continues(result, result.prompt_token_ids, changed)
        recorded = zip(session.policy_versions, session.sampled_mask, strict=True)
        assert [version for version, on in recorded if on] == [old_version, "changed", "changed"]

        reply = [token for delta in deltas for token in delta.token_ids]
        versions = [version for delta in deltas for version in delta.policy_versions or ()]
        old_count = len(reply) - versions.count("changed")
        assert len(reply) == 12
        (old,), (new,) = reference.logits(prompt, [reply]), changed.logits(prompt, [reply])
        self.assert_best(reply, torch.cat([old[:old_count], new[old_count:]]))

        restored = session.complete(" And so", greedy(bridge, 1))
        self.assert_continues(restored, restored.prompt_token_ids, reference)

    def test_weights_of_wrong_shapes_are_refused_before_anything_changes(
        self, bridge: Bridge, reference: Reference, weights_folder: Path
    ) -> None:
        # The vectors fit, so an engine that checks only as it loads would take some of them.
        wrong = {
            name: torch.zeros(weight.shape if weight.ndim < 2 else (1, *weight.shape[1:]))
            for name, weight in reference.model.named_parameters()
        }
        reference.model.save_pretrained(weights_folder, state_dict=wrong)
        version = bridge.policy_version
        refusal = InputError if declares(bridge, "update_weights") else UnsupportedError
        with pytest.raises(refusal, match="shape" if refusal is InputError else "weights"):
            bridge.update_weights(weights_folder)
        assert bridge.policy_version == version
        result = bridge.complete(PROMPT, greedy(bridge, 1))
        self.assert_continues(result, result.prompt_token_ids, reference)

    def test_a_sleeping_engine_refuses_requests_and_a_session_goes_on_after_it_wakes(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        session = bridge.session()
        session.complete(PROMPT, greedy(bridge, 1))
        with refused_unless_declared(bridge, "sleep", match="sleep"):
            bridge.sleep()
            try:
                with pytest.raises(EngineError, match="wake"):
                    session.complete(" And then", greedy(bridge, 1))
            finally:
                bridge.wake()
        result = session.complete(" And then", greedy(bridge, 2))
        self.assert_continues(result, result.prompt_token_ids, reference)

    def test_nothing_is_cached_after_a_reset(self, bridge: Bridge, reference: Reference) -> None:
        session = bridge.session()
        session.complete(LONG_TEXT, greedy(bridge, 1))
        with refused_unless_declared(bridge, "reset_cache", match="cache"):
            bridge.reset_cache()
            result = session.complete(" And then", greedy(bridge, 1))
            assert result.cached_tokens == 0
            self.assert_continues(result, result.prompt_token_ids, reference)
