"""Tests that a bad or cancelled request does not break the engine for others."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import ContextLengthError, InputError, SamplingParams, UnsupportedError
from promptwire.preprocess import ModelInfo
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import PROMPT, Suite, greedy

_BAD_PROMPTS: dict[str, Callable[[ModelInfo], Any]] = {
    "no_tokens": lambda model: [],
    "misspelt_key": lambda model: {"prompt": PROMPT, "cache_slat": "a"},
    "lone_surrogate": lambda model: "a\ud800",
    "negative_id": lambda model: [1, -1],
    "id_past_the_vocabulary": lambda model: [1, model.vocab_size],
    "edited_inputs": lambda model: {"type": "token", "prompt_token_ids": [model.vocab_size]},
    "too_long": lambda model: [5] * (model.max_model_len + 1),
    "no_room_for_a_reply": lambda model: [5] * model.max_model_len,
    "narrow_embeddings": lambda model: {"prompt_embeds": torch.zeros(2, model.hidden_size - 1)},
    "nan_embeddings": lambda model: {
        "prompt_embeds": torch.full((2, model.hidden_size), torch.nan)
    },
    "pair": lambda model: {"encoder_prompt": PROMPT, "decoder_prompt": "A"},
    "image": lambda model: {
        "prompt": PROMPT,
        "multi_modal_data": {"image": torch.zeros(8, 8, 3, dtype=torch.uint8)},
    },
}
_BAD_PARAMETERS: dict[str, Callable[[ModelInfo], dict[str, object]]] = {
    "stop_id_past_the_vocabulary": lambda model: {"stop_token_ids": [model.vocab_size]},
    "bias_past_the_vocabulary": lambda model: {"logit_bias": {model.vocab_size: 1}},
    "allowed_id_past_the_vocabulary": lambda model: {"allowed_token_ids": [model.vocab_size]},
    "broken_regex": lambda model: {"structured_outputs": {"regex": "(a"}},
    "broken_schema": lambda model: {"structured_outputs": {"json": {"type": "no such type"}}},
    "missing_adapter": lambda model: {"lora_adapter": "/no/such/adapter"},
    "unknown_extra_argument": lambda model: {"extra_args": {"no_such_argument": 1}},
}


class RecoveryTests(Suite):
    def assert_answers(self, bridge: Bridge, reference: Reference) -> None:
        result = bridge.complete(PROMPT, greedy(bridge, 1))
        self.assert_continues(result, reference.encode(PROMPT), reference)

    @pytest.mark.parametrize("case", [*_BAD_PROMPTS, *_BAD_PARAMETERS])
    def test_the_engine_answers_after_a_bad_request(
        self, bridge: Bridge, reference: Reference, case: str
    ) -> None:
        model = bridge.preprocessor.model
        prompt = _BAD_PROMPTS[case](model) if case in _BAD_PROMPTS else PROMPT
        fields = _BAD_PARAMETERS[case](model) if case in _BAD_PARAMETERS else {}
        with pytest.raises((InputError, UnsupportedError)):
            bridge.complete(prompt, SamplingParams(max_tokens=2).replace(**fields))
        self.assert_answers(bridge, reference)

    def test_a_cancelled_request_does_not_disturb_its_neighbour_or_the_next(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        ids = reference.encode(PROMPT)
        cancelled = bridge.generate(PROMPT, SamplingParams(n=2, max_tokens=200, ignore_eos=True))
        neighbour = bridge.generate(ids, greedy(bridge, 5))
        next(cancelled)
        deltas = [next(neighbour)]
        cancelled.close()
        reply = [token for delta in [*deltas, *neighbour] for token in delta.token_ids]
        assert reply == reference.logits(ids, [reply])[0].argmax(-1).tolist()
        self.assert_answers(bridge, reference)

    def test_a_cancel_at_any_turn_of_the_loop_ends_the_request(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        ids = reference.encode(PROMPT)
        params = SamplingParams(max_tokens=200, ignore_eos=True)

        async def cancel_after(turns: int) -> None:
            async with bridge.async_bridge.session() as session:
                task = asyncio.ensure_future(session.complete(ids, params))
                for _ in range(turns):
                    await asyncio.sleep(0)
                    # Without this pause, the loop turns many times while one thread does its step.
                    time.sleep(0.0005)
                if task.cancel():
                    await asyncio.wait([task], timeout=60)
                    assert task.cancelled(), f"a cancel after {turns} turns was lost"
                    assert all(turn.end - turn.reply_start == 200 for turn in session.turns)
                else:
                    assert len(task.result().token_ids) == 200

        for turns in (*range(1, 25), 50, 100):
            bridge.run(cancel_after(turns))
        self.assert_answers(bridge, reference)

    def test_a_turn_that_overflows_leaves_the_session_as_it_was(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        session = bridge.session()
        session.complete(PROMPT, greedy(bridge, 1))
        before = session.token_ids
        with pytest.raises(ContextLengthError):
            session.complete([5] * (bridge.preprocessor.model.max_model_len - 1), greedy(bridge))
        self.assert_continues(session.complete([5], greedy(bridge, 1)), [*before, 5], reference)
