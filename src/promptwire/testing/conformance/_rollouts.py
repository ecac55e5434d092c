"""Tests of what a trainer needs of sessions: seeds, interruptions, forks and exact examples."""

import warnings

import pytest

from promptwire.engine_bridge import Bridge
from promptwire.inputs import ChatPrompt, InputError, SamplingParams, UnsupportedError
from promptwire.preprocess import TrainingExample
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

_LONGEST_CONTEXT_TO_FILL = 2048
_FORCED_CALL: ChatPrompt = {
    "messages": [{"role": "user", "content": "What time is it?"}],
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "clock",
                "description": "Tells the time.",
                "parameters": {"type": "object", "properties": {}},
            },
        }
    ],
    "tool_choice": {"type": "function", "function": {"name": "clock"}},
}


def _trained_ids(example: TrainingExample) -> list[int]:
    return [token for token, on in zip(example.token_ids, example.loss_mask, strict=True) if on]


class RolloutTests(Suite):
    def test_a_session_seed_repeats_the_forks_of_a_prefilled_prompt(self, bridge: Bridge) -> None:
        def replies() -> list[list[int]]:
            root = bridge.session(seed=7)
            root.complete(OPEN_PROMPT, SamplingParams(max_tokens=0))
            params = SamplingParams(max_tokens=4, ignore_eos=True)
            return [root.fork().resume(params).token_ids for _ in range(2)]

        with refused_unless_declared(bridge, "seed", match="seed"):
            first, second = replies()
            assert first != second
            assert replies() == [first, second]

    def test_an_interrupted_reply_resumes_as_if_it_was_never_cut(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        prompt, session = reference.encode(PROMPT), bridge.session()
        stream = session.generate(prompt, greedy(bridge, 100, ignore_eos=True))
        deltas = [next(stream)]
        session.interrupt()
        deltas += stream
        reply = [token for delta in deltas for token in delta.token_ids]
        assert deltas[-1].finish_reason == ("abort" if len(reply) < 100 else "length")
        assert session.token_ids == prompt + reply

        rest = session.resume(greedy(bridge, 2, ignore_eos=True))
        self.assert_continues(rest, prompt + reply, reference)
        self.assert_best(reply, *reference.logits(prompt, [reply]))
        assert session.sampled_mask == [False] * len(prompt) + [True] * (len(reply) + 2)
        assert len(session.turns) == 1

    def test_a_fork_of_the_first_turn_does_not_see_the_second(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        session = bridge.session()
        session.complete(PROMPT, greedy(bridge, 1))
        start = session.token_ids
        session.complete(" And of Spain?", greedy(bridge, 1))
        result = session.fork(turns=1).complete(" Now count:", greedy(bridge, 2))
        self.assert_continues(
            result, start + reference.encode(" Now count:", first=False), reference
        )

    def test_a_training_example_has_the_logprobs_of_a_forward_pass(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        if declares(bridge, "temperature"):
            params = params.replace(temperature=0.7)
        session = bridge.session()
        replies = [session.complete(text, params).token_ids for text in (OPEN_PROMPT, " and then")]
        (example,) = session.training_examples()
        assert list(example.token_ids) == session.token_ids
        assert _trained_ids(example) == replies[0] + replies[1]
        if declares(bridge, "logprobs"):
            first, *rest = example.token_ids
            (logits,) = reference.logits([first], [rest])
            logprobs = reported_logprobs(logits, params, bridge.capabilities.logprobs_mode)
            pairs = zip([0.0, *picked(logprobs, rest).tolist()], example.loss_mask, strict=True)
            self.assert_close(list(example.logprobs), [logprob * on for logprob, on in pairs])

    def test_a_session_outgrows_the_context_and_trains_on_each_id_once(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        limit = bridge.max_model_len
        if limit > _LONGEST_CONTEXT_TO_FILL:
            pytest.skip(f"open the bridge with max_model_len={_LONGEST_CONTEXT_TO_FILL} or less")
        words = reference.encode(PROMPT, first=False) * limit
        session = bridge.session(on_overflow="drop_oldest_turns")
        sampled = []
        for length in (limit * 3 // 4, 4, limit // 4):
            result = session.complete(words[:length], greedy(bridge, 2, ignore_eos=True))
            sampled += result.token_ids
        assert [turn.segment for turn in session.turns] == [0, 0, 1]
        kept = words[:4] + sampled[2:4] + words[: limit // 4]
        assert result.prompt_token_ids[-len(kept) :] == kept
        self.assert_continues(result, session.token_ids[:-2], reference)
        assert [_trained_ids(e) for e in session.training_examples()] == [sampled[:4], sampled[4:]]

    def test_the_forced_start_of_a_call_is_not_marked_as_sampled(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        _skip_unless_a_call_can_be_forced(bridge)
        session = bridge.session()
        free = bridge.preprocessor.token_ids({**_FORCED_CALL, "tool_choice": "auto"})
        result = session.complete(_FORCED_CALL, greedy(bridge, 2))
        prompt = result.prompt_token_ids
        assert "clock" in reference.decode(prompt[len(free) - 1 :])
        assert session.sampled_mask == [False] * len(prompt) + [True] * len(result.token_ids)
        self.assert_continues(result, prompt, reference)


def _skip_unless_a_call_can_be_forced(bridge: Bridge) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            bridge.preprocessor.token_ids(_FORCED_CALL)
    except (InputError, UnsupportedError) as error:
        pytest.skip(f"the model cannot be made to call a tool: {error}")
