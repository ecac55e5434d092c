"""Tests that each sampling parameter has the same meaning on every engine."""

from collections.abc import Callable
from typing import Any

import pytest
import torch

from promptwire.engine_bridge import Bridge, Result
from promptwire.inputs import SamplingParams
from promptwire.testing.conformance._formulas import adjusted, deviation, distribution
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

_MAX_DEVIATION = 4.5
_UNIVERSAL = {"stop_token_ids"}  # Every engine applies this, so none declares it.


def _word(reference: Reference, text: str) -> int:
    return reference.encode(text, first=False)[0]


def _two_words(reference: Reference) -> dict[int, float]:
    return {_word(reference, " very"): 50, _word(reference, " big"): 50}


_GREEDY_CASES: dict[str, Callable[[Reference], dict[str, Any]]] = {
    "logit_bias": lambda ref: {"logit_bias": {_word(ref, " Paris"): -100, _word(ref, " big"): 8}},
    "bad_words": lambda ref: {"bad_words": ["Paris"]},
    "bad_words_of_two_tokens": lambda ref: {"bad_words": ["Paris."]},
    "min_tokens": lambda ref: {"min_tokens": 3, "stop_token_ids": [_word(ref, ".")]},
    "repetition_penalty": lambda ref: {"repetition_penalty": 1.8},
    "presence_penalty": lambda ref: {"presence_penalty": 1.5},
    "frequency_penalty": lambda ref: {"frequency_penalty": 1.5},
    # The bias limits the reply to two ids. Only a growing penalty lets the less likely one win.
    "presence_counts_once": lambda ref: {"presence_penalty": 2, "logit_bias": _two_words(ref)},
    "frequency_counts_each": lambda ref: {"frequency_penalty": 2, "logit_bias": _two_words(ref)},
    "bias_before_penalty": lambda ref: {
        "repetition_penalty": 3,
        "logit_bias": {_word(ref, " France"): 25},
    },
    "allowed_token_ids": lambda ref: {"allowed_token_ids": list(_two_words(ref))},
}
_SAMPLED_CASES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "cold": {"temperature": 0.5},
    "hot": {"temperature": 1.6},
    "top_k": {"temperature": 2, "top_k": 3},
    "top_p": {"temperature": 1.3, "top_p": 0.4},
    "min_p": {"temperature": 1.6, "min_p": 0.3},
    "top_k_before_top_p": {"temperature": 2, "top_k": 6, "top_p": 0.5},
}


class ParameterTests(Suite):
    def assert_follows(self, result: Result, params: SamplingParams, reference: Reference) -> None:
        prompt, reply = result.prompt_token_ids, result.token_ids
        (logits,) = reference.logits(prompt, [reply])
        self.assert_greedy(result, logits, adjusted(logits, params, prompt, reply, reference))

    @pytest.mark.parametrize("case", _GREEDY_CASES)
    def test_a_parameter_changes_the_greedy_reply_as_defined(
        self, bridge: Bridge, reference: Reference, case: str
    ) -> None:
        fields = _GREEDY_CASES[case](reference)
        params = greedy(bridge, **fields)
        names = fields.keys() - _UNIVERSAL
        with refused_unless_declared(bridge, *names, match="|".join(names)):
            self.assert_follows(bridge.complete(PROMPT, params), params, reference)

    @pytest.mark.parametrize("case", _SAMPLED_CASES)
    def test_samples_come_from_the_defined_distribution(
        self, bridge: Bridge, reference: Reference, case: str
    ) -> None:
        fields = _SAMPLED_CASES[case]
        seed = 7 if declares(bridge, "seed") else None
        params = SamplingParams(n=8, max_tokens=6, ignore_eos=True, seed=seed, **fields)
        with refused_unless_declared(bridge, *fields):
            result = bridge.complete(OPEN_PROMPT, params)
            replies = [output.token_ids for output in result.outputs]
            logits = torch.cat(reference.logits(result.prompt_token_ids, replies))
            ids = [token for reply in replies for token in reply]
            assert len(ids) == 8 * 6
            assert len(set(map(tuple, replies))) > 1
            assert picked(distribution(logits, params, 2 * self.tolerance), ids).min() > 0
            assert abs(deviation(distribution(logits, params), ids)) < _MAX_DEVIATION

    def test_a_seed_gives_the_same_reply_alone_and_among_others(self, bridge: Bridge) -> None:
        one, other = (SamplingParams(max_tokens=6, seed=seed) for seed in (11, 2**63 - 1))
        with refused_unless_declared(bridge, "seed"):
            alone = bridge.complete(OPEN_PROMPT, one)
            crowd = bridge.complete_batch([OPEN_PROMPT] * 3, [other, one, one.replace(seed=None)])
            assert crowd[1].token_ids == alone.token_ids != crowd[0].token_ids

    def test_requests_without_a_seed_differ(self, bridge: Bridge) -> None:
        params = SamplingParams(n=3, max_tokens=3)
        first, second = (bridge.complete(OPEN_PROMPT, params) for _ in range(2))
        assert [o.token_ids for o in first.outputs] != [o.token_ids for o in second.outputs]

    def test_concurrent_requests_keep_their_own_parameters(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        cases = [make(reference) for make in _GREEDY_CASES.values()]
        usable = [case for case in cases if declares(bridge, *case.keys() - _UNIVERSAL)]
        each = [greedy(bridge, 3 + i % 3, **case) for i, case in enumerate([{}, *usable])]
        results = bridge.complete_batch([PROMPT] * len(each), each)
        prompt = reference.encode(PROMPT)
        all_logits = reference.logits(prompt, [result.token_ids for result in results])
        for params, result, logits in zip(each, results, all_logits, strict=True):
            scores = adjusted(logits, params, prompt, result.token_ids, reference)
            self.assert_greedy(result, logits, scores)
            assert result.finish_reason == "stop" or len(result.token_ids) == params.max_tokens

    def test_a_repetition_penalty_does_not_count_embedding_rows(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        rows = reference.embed(reference.encode("red green blue red green blue red green"))
        params = greedy(bridge, 3, repetition_penalty=2)
        with refused_unless_declared(bridge, "embeds", "repetition_penalty"):
            result = bridge.complete({"prompt_embeds": rows}, params)
            logits = reference.logits_after_rows(rows, result.token_ids)
            scores = adjusted(logits, params, [], result.token_ids, reference)
            self.assert_greedy(result, logits, scores)

    def test_a_stop_id_and_a_stop_string_end_the_reply(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        (ids,) = reference.generate([reference.encode(PROMPT)], 2)
        text = reference.decode(ids)
        # The string starts inside the first token, and ends with the second.
        cut = len(reference.decode(ids[:1])) - 1
        by_id, by_string = bridge.complete_batch(
            [PROMPT] * 2, [greedy(bridge, stop_token_ids=ids[1:]), greedy(bridge, stop=text[cut:])]
        )
        assert (by_id.token_ids, by_id.finish_reason, by_id.stop_reason) == (ids, "stop", ids[1])
        assert (by_string.token_ids, by_string.stop_reason) == (ids, text[cut:])
        assert by_string.text.strip() == text[:cut].strip()

    def test_the_end_token_ends_the_reply_unless_it_is_ignored(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        end = reference.tokenizer.eos_token_id
        params = greedy(bridge, 3, logit_bias={end: 100})
        with refused_unless_declared(bridge, "logit_bias"):
            ended, ignored = bridge.complete_batch(
                [PROMPT] * 2, [params, params.replace(ignore_eos=True)]
            )
            assert (ended.token_ids, ended.text, ended.finish_reason) == ([end], "", "stop")
            assert (ignored.token_ids, ignored.finish_reason) == ([end] * 3, "length")

    def test_min_tokens_holds_the_end_token_back(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        params = greedy(bridge, min_tokens=2, logit_bias={reference.tokenizer.eos_token_id: 100})
        with refused_unless_declared(bridge, "logit_bias", "min_tokens"):
            result = bridge.complete(PROMPT, params)
            assert (len(result.token_ids), result.finish_reason) == (3, "stop")
            self.assert_follows(result, params, reference)
