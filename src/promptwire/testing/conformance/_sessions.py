"""Tests that a session's turn equals a fresh request on the same context."""

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import SamplingParams, StreamingInput
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import (
    PROMPT,
    Suite,
    declares,
    greedy,
    picked,
    refused_unless_declared,
)

_CHUNKS = (PROMPT, " And of Spain?", " Now count: 1, 2,")


class SessionTests(Suite):
    @pytest.mark.parametrize("pin", [False, True], ids=["plain", "pinned"])
    def test_three_turns_equal_fresh_requests_on_their_contexts(
        self, bridge: Bridge, reference: Reference, pin: bool
    ) -> None:
        each = [greedy(bridge, count) for count in (4, 2, 3)]
        with refused_unless_declared(bridge, *["pin"] * pin), bridge.session(pin=pin) as session:
            context: list[int] = []
            contexts, replies = [], []
            for chunk, params in zip(_CHUNKS, each, strict=True):
                context += reference.encode(chunk, first=not context)
                contexts.append(list(context))
                replies.append(session.complete(chunk, params).token_ids)
                context += replies[-1]
            assert session.token_ids == context
            assert [r.token_ids for r in bridge.complete_batch(contexts, each)] == replies

            sampled = torch.tensor(session.sampled_mask[1:]).bool()
            (logits,) = reference.logits(context[:1], [context[1:]])
            assert logits.argmax(-1)[sampled].tolist() == [i for reply in replies for i in reply]
            if declares(bridge, "logprobs"):
                expected = picked(logits.log_softmax(-1), context[1:]) * sampled
                self.assert_close(session.logprobs, [0.0, *expected.tolist()])

    @pytest.mark.parametrize("pin", [False, True], ids=["plain", "pinned"])
    def test_a_session_goes_on_after_a_prefill_a_stop_string_and_a_cancelled_turn(
        self, bridge: Bridge, reference: Reference, pin: bool
    ) -> None:
        ids = reference.encode(PROMPT)
        stop = reference.decode(reference.generate([ids], 1)[0]).strip()
        with refused_unless_declared(bridge, *["pin"] * pin), bridge.session(pin=pin) as session:
            session.complete(ids[:2], greedy(bridge, 0))
            assert session.complete(ids[2:], greedy(bridge, 50, stop=stop)).stop_reason == stop
            before = session.token_ids
            abandoned = session.generate(" Never mind:", greedy(bridge, 50, ignore_eos=True))
            next(abandoned)
            abandoned.close()
            result = session.complete(_CHUNKS[1], greedy(bridge, 3))
            context = before + reference.encode(_CHUNKS[1], first=False)
            assert result.prompt_token_ids == context
            self.assert_continues(result, context, reference)

    def test_a_stream_of_chunks_keeps_each_turn_apart(self, bridge: Bridge) -> None:
        chunks = [
            StreamingInput(chunk, SamplingParams(max_tokens=count, ignore_eos=True))
            for chunk, count in zip(_CHUNKS, (2, 1, 2), strict=True)
        ]
        deltas = list(bridge.generate(chunks))
        assert [delta.turn for delta in deltas for _ in delta.token_ids] == [0, 0, 1, 2, 2]
        assert [delta.turn for delta in deltas if delta.finish_reason == "length"] == [0, 1, 2]

    def test_forks_do_not_see_each_other(self, bridge: Bridge, reference: Reference) -> None:
        session = bridge.session()
        session.complete(PROMPT, greedy(bridge, 1))
        start = session.token_ids
        for branch, chunk in zip((session.fork(), session), _CHUNKS[1:], strict=True):
            result = branch.complete(chunk, greedy(bridge, 2))
            self.assert_continues(result, start + reference.encode(chunk, first=False), reference)

    def test_text_ids_and_embeddings_mix_in_one_session(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        soft = reference.embed(reference.encode(_CHUNKS[1], first=False)) * 1.25
        last = reference.encode(_CHUNKS[2], first=False)
        session = bridge.session()
        with refused_unless_declared(bridge, "embeds", "mixed_embeds"):
            first = session.complete(PROMPT, greedy(bridge, 2))
            second = session.complete({"prompt_embeds": soft}, greedy(bridge, 2))
            third = session.complete(last, greedy(bridge, 2))
            rows = torch.cat([reference.embed(reference.encode(PROMPT) + first.token_ids), soft])
            self.assert_greedy(second, reference.logits_after_rows(rows, second.token_ids))
            rows = torch.cat([rows, reference.embed(second.token_ids + last)])
            self.assert_greedy(third, reference.logits_after_rows(rows, third.token_ids))
