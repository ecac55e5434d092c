"""Tests of the logprobs of replies, of prompts and of given continuations."""

from collections.abc import Sequence

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import SamplingParams, UnsupportedError
from promptwire.testing.conformance._formulas import reported_logprobs
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import (
    OPEN_PROMPT,
    PROMPT,
    Suite,
    declares,
    greedy,
    picked,
    refused_unless_declared,
)


class LogprobTests(Suite):
    def assert_likeliest(
        self, actual: Sequence[dict[int, float] | None], logprobs: torch.Tensor, count: int
    ) -> None:
        for top, row in zip(actual, logprobs, strict=True):
            assert top is not None
            self.assert_close(list(top.values()), row[list(top)].tolist())
            self.assert_close(sorted(top.values(), reverse=True), row.topk(count).values.tolist())

    def test_logprobs_are_raw_whatever_was_sampled(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        if bridge.capabilities.logprobs_mode != "raw":
            pytest.skip("the engine gives processed logprobs")
        params = SamplingParams(max_tokens=4, temperature=2, logprobs=3)
        with refused_unless_declared(bridge, "logprobs"):
            result = bridge.complete(PROMPT, params)
            (logits,) = reference.logits(result.prompt_token_ids, [result.token_ids])
            logprobs = logits.log_softmax(-1)
            self.assert_close(result.logprobs, picked(logprobs, result.token_ids).tolist())
            self.assert_likeliest(result.top_logprobs or [], logprobs, 3)

    def test_logprobs_come_only_when_asked_for(self, bridge: Bridge) -> None:
        result = bridge.complete(PROMPT, SamplingParams(max_tokens=1))
        assert (result.logprobs, result.top_logprobs, result.prompt_logprobs) == (None, None, None)

    @pytest.mark.parametrize("max_tokens", [0, 2])
    def test_prompt_logprobs_score_each_id_but_the_first(
        self, bridge: Bridge, reference: Reference, max_tokens: int
    ) -> None:
        first, *rest = reference.encode(PROMPT)
        with refused_unless_declared(bridge, "prompt_logprobs"):
            result = bridge.complete(PROMPT, greedy(bridge, max_tokens, prompt_logprobs=2))
            logprobs = reference.logits([first], [rest])[0].log_softmax(-1)
            assert len(result.token_ids) == max_tokens
            self.assert_close(result.prompt_logprobs, [None, *picked(logprobs, rest).tolist()])
            assert result.prompt_top_logprobs is not None
            assert result.prompt_top_logprobs[0] is None
            self.assert_likeliest(result.prompt_top_logprobs[1:], logprobs, 2)

    def test_logprobs_are_given_up_to_the_declared_limit(self, bridge: Bridge) -> None:
        limit = bridge.capabilities.max_logprobs
        with refused_unless_declared(bridge, "logprobs"):
            result = bridge.complete(PROMPT, greedy(bridge, 1, logprobs=limit or 50))
            assert [len(top) for top in result.top_logprobs or []] == [limit or 50]
        if limit is not None:
            with pytest.raises(UnsupportedError):
                bridge.complete(PROMPT, greedy(bridge, 1, logprobs=limit + 1))

    def test_importance_ratios_are_one_in_the_declared_mode(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        filters = {"temperature": 0.7, "top_p": 0.9}
        params = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=1).replace(**filters)
        with refused_unless_declared(bridge, "logprobs", *filters):
            result = bridge.complete(OPEN_PROMPT, params)
            (logits,) = reference.logits(result.prompt_token_ids, [result.token_ids])
            expected = reported_logprobs(logits, params, bridge.capabilities.logprobs_mode)
            ratios = (picked(expected, result.token_ids) - torch.tensor(result.logprobs)).exp()
            self.assert_close(ratios.tolist(), [1.0] * 6)
            self.assert_likeliest(result.top_logprobs or [], expected, 1)

    def test_a_likelihood_is_the_sum_of_the_raw_logprobs(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        context, text = reference.encode(PROMPT), " a big red dog"
        (best,) = reference.generate([context], 2)
        each = [reference.encode(text, first=False), best]
        source = "loglikelihood" if declares(bridge, "loglikelihood") else "prompt_logprobs"
        with refused_unless_declared(bridge, source, match=source):
            scores = bridge.loglikelihood(PROMPT, [text, best])
            for score, ids, logits in zip(
                scores, each, reference.logits(context, each), strict=True
            ):
                expected = picked(logits.log_softmax(-1), ids).sum().item()
                assert score.logprob == pytest.approx(expected, abs=self.tolerance * len(ids))
                rivals = logits.scatter(-1, torch.tensor(ids)[:, None], -torch.inf).max(-1).values
                lead = (picked(logits, ids) - rivals).min().item()
                assert score.is_greedy == (lead > 0) or abs(lead) <= 2 * self.tolerance
