"""Sessions behave like a simple reference that is three lists."""

import copy
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from promptwire import Bridge, EngineError, InputError, SamplingParams
from promptwire.testing import ScriptedEngine, ScriptedReply
from promptwire.testing import strategies as pw
from support.equality import comparable

END = 2
REPLIES = st.lists(st.integers(20, 49151), min_size=1, max_size=5)


@dataclass
class Expected:
    ids: list = field(default_factory=list)
    mask: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)

    def add(self, ids, logprob=None):
        self.ids += ids
        self.mask += [logprob is not None] * len(ids)
        self.logprobs += [logprob or 0.0] * len(ids)


def test_no_sequence_of_steps_makes_a_session_drift(pre, reference_tokenizer, tmp_path):
    chunks = pw.streaming_inputs(preprocessor=pre).map(lambda chunk: chunk.prompt)

    def ids_of(prompt):
        if isinstance(prompt, dict):
            [(key, prompt)] = prompt.items()
            if key == "prompt_embeds":
                return [-1] * prompt.shape[-2]
        return reference_tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    class Sessions(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.engine = ScriptedEngine(lambda _: self.reply)
            self.bridge = Bridge(pre, engine=self.engine)
            self.sessions = [(self.bridge.session("salt"), Expected())]

        def pick(self, index):
            return self.sessions[index % len(self.sessions)]

        @rule(index=st.integers(0), chunk=chunks, reply=REPLIES, budget=st.integers(0, 7))
        def send(self, index, chunk, reply, budget):
            session, expected = self.pick(index)
            self.reply = ScriptedReply(reply, logprob=-1.0 - budget)
            result = session.complete(chunk, SamplingParams(max_tokens=budget))
            expected.add(ids_of(chunk))
            assert result.prompt_token_ids == expected.ids
            assert self.engine.requests[-1].inputs["cache_salt"] == "salt"
            expected.add([*reply, END][:budget], self.reply.logprob)

        @rule(index=st.integers(0))
        def fork(self, index):
            session, expected = self.pick(index)
            self.sessions.append((session.fork(), copy.deepcopy(expected)))

        @rule(index=st.integers(0), chunk=chunks, reply=REPLIES, stalls=st.booleans())
        def cancel(self, index, chunk, reply, stalls):
            self.reply = ScriptedReply(reply, stall_after=1 if stalls else None)
            stream = self.pick(index)[0].generate(chunk)
            next(stream)
            stream.close()

        @rule(index=st.integers(0), chunk=chunks, reply=REPLIES, after=st.integers(0, 1))
        def fail(self, index, chunk, reply, after):
            self.reply = ScriptedReply(reply, fail_after=after)
            with pytest.raises(EngineError):
                self.pick(index)[0].complete(chunk)

        @rule(index=st.integers(0), prompt=pw.invalid_prompts(preprocessor=pre))
        def send_a_bad_chunk(self, index, prompt):
            with pytest.raises(InputError):
                self.pick(index)[0].complete(prompt)

        @rule(index=st.integers(0))
        def save_and_load(self, index):
            session, expected = self.pick(index)
            session.save(tmp_path / "session.json")
            loaded = self.bridge.load_session(tmp_path / "session.json")
            assert loaded.turns == session.turns
            assert comparable(loaded.inputs) == comparable(session.inputs)
            self.sessions.append((loaded, copy.deepcopy(expected)))

        @invariant()
        def each_session_is_as_expected(self):
            assert not self.engine.active
            for session, expected in self.sessions:
                assert (
                    Expected(session.token_ids, session.sampled_mask, session.logprobs) == expected
                )

        def teardown(self):
            self.bridge.close()

    steps = settings(max_examples=settings().max_examples // 3, stateful_step_count=20)
    run_state_machine_as_test(Sessions, settings=steps)
