"""Tests that each kind of prompt gets the reference model's reply."""

import uuid
from typing import ClassVar

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import SamplingParams, TokensPrompt, UnsupportedError
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import (
    LONG_TEXT,
    PROMPT,
    Suite,
    declares,
    greedy,
    refused_unless_declared,
)

_TEN_PROMPTS = (
    PROMPT,
    "def fibonacci(n):\n   ",
    "Once upon a time, there was",
    "1, 2, 3, 5, 8,",
    "Water boils at",
    "Q: What colour is the sky?\nA:",
    "Bonjour, je m'appelle",
    "東京は日本の",
    "Hi",
    "  Two spaces, a tab\tand an emoji 🙂 walk into",
)


class PromptTests(Suite):
    shares_prefixes: ClassVar[bool] = True
    """Whether the cache serves any request with the same prefix, not only a session's next turn."""

    def test_greedy_ids_equal_generate_on_ten_prompts(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        prompts = [reference.encode(text) for text in _TEN_PROMPTS]
        results = bridge.complete_batch(_TEN_PROMPTS, SamplingParams(temperature=0, max_tokens=10))
        assert [result.prompt_token_ids for result in results] == prompts
        assert [result.token_ids for result in results] == reference.generate(prompts, 10)

    def test_a_stream_of_ids_has_the_reply_and_one_finish_reason(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        prompt = reference.encode(PROMPT)
        deltas = list(bridge.generate(prompt, greedy(bridge, 4, ignore_eos=True)))
        ids = [token for delta in deltas for token in delta.token_ids]
        assert ids == reference.logits(prompt, [ids])[0].argmax(-1).tolist()
        assert len(ids) == 4
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]

    def test_embeddings_of_ids_give_the_reply_of_the_ids(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        ids = reference.encode(PROMPT)
        with refused_unless_declared(bridge, "embeds"):
            result = bridge.complete({"prompt_embeds": reference.embed(ids)}, greedy(bridge))
            self.assert_continues(result, ids, reference)

    def test_embeddings_that_differ_in_one_value_share_no_cache_entry(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        rows = reference.embed(reference.encode(LONG_TEXT))
        with refused_unless_declared(bridge, "embeds"):
            bridge.complete({"prompt_embeds": rows}, greedy(bridge, 1))
            rows[0, 0] += 5
            result = bridge.complete({"prompt_embeds": rows}, greedy(bridge, 2))
            assert result.cached_tokens == 0
            self.assert_greedy(result, reference.logits_after_rows(rows, result.token_ids))

    def test_embedding_rows_have_no_prompt_logprobs(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        rows = reference.embed(reference.encode(PROMPT))
        with refused_unless_declared(bridge, "embeds", "embeds_prompt_logprobs", "prompt_logprobs"):
            result = bridge.complete({"prompt_embeds": rows}, greedy(bridge, 1, prompt_logprobs=0))
            assert result.prompt_logprobs == [None] * len(rows)

    def test_embed_gives_the_input_embeddings(self, bridge: Bridge, reference: Reference) -> None:
        ids = reference.encode(PROMPT)
        with refused_unless_declared(bridge, "embed"):
            torch.testing.assert_close(bridge.embed(ids), reference.embed(ids))

    def test_token_type_ids_are_not_dropped(self, bridge: Bridge, reference: Reference) -> None:
        ids = reference.encode(PROMPT)
        types = [i % 2 for i in range(len(ids))]
        prompt: TokensPrompt = {"prompt_token_ids": ids, "token_type_ids": types}
        with refused_unless_declared(bridge, "token_type_ids"):
            result = bridge.complete(prompt, greedy(bridge, 1))
            output = reference.model(torch.tensor([ids]), token_type_ids=torch.tensor([types]))
            self.assert_greedy(result, output.logits[0, -1:])

    def test_a_model_that_generates_does_not_score(self, bridge: Bridge) -> None:
        with pytest.raises(UnsupportedError):
            bridge.score("a query", ["a document"])

    def test_a_salt_separates_the_cache(self, bridge: Bridge, reference: Reference) -> None:
        ids, params = reference.encode(LONG_TEXT), greedy(bridge, 2)
        salt = uuid.uuid4().hex
        with refused_unless_declared(bridge, "cache_salt"):
            first, again, other = (
                bridge.complete({"prompt_token_ids": ids, "cache_salt": each}, params)
                for each in (salt, salt, salt + "2")
            )
            self.assert_continues(again, ids, reference)
            assert first.token_ids == again.token_ids == other.token_ids
            assert first.cached_tokens == other.cached_tokens == 0
            if declares(bridge, "cached_tokens") and self.shares_prefixes:
                assert 0 < again.cached_tokens <= len(ids)

    def test_a_later_turn_reports_its_cached_context(self, bridge: Bridge) -> None:
        session = bridge.session()
        session.complete(LONG_TEXT, greedy(bridge, 1))
        held = len(session.token_ids)
        cached = session.complete(" And then", greedy(bridge, 1)).cached_tokens
        assert 0 < cached <= held if declares(bridge, "cached_tokens") else cached == 0
