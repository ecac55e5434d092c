"""Long rollouts, in a context so small that it overflows, behave like a list of turns.

Each session has a twin that gets the same steps, but is never saved and loaded.
"""

import dataclasses
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from promptwire import Bridge, ContextLengthError, InputError, SamplingParams
from promptwire.testing import ScriptedEngine, ScriptedReply

LIMIT, END = 64, 2
SYSTEM = {"role": "system", "content": "Be brief."}
WORDS = st.sampled_from([" red", " green", " blue", " cat", " dog"])  # one id each
TEXTS = st.lists(WORDS, min_size=1, max_size=16).map("".join)
REPLIES = st.lists(WORDS, min_size=1, max_size=6).map("".join)
INDEXES = st.integers(0, 3)


@dataclass(frozen=True)
class Turn:
    chunk: str
    sampled: tuple = ()
    """The id, the logprob and the weights' version of each id of the reply."""
    context: tuple = ()
    """The ids that the engine was last given, and those that it sampled after them."""

    @property
    def reply(self):
        return [token for token, _, _ in self.sampled]


class Rollouts(RuleBasedStateMachine):
    def __init__(self, pre, tokenizer, path, is_chat):
        super().__init__()
        self.tokenizer, self.path, self.is_chat = tokenizer, path, is_chat
        self.engine = ScriptedEngine(lambda _: self.reply)
        self.bridge = Bridge(pre, engine=self.engine)
        twins = [self.bridge.session(seed=3, on_overflow="drop_oldest_turns") for _ in range(2)]
        self.branches = [(twins, [])]
        self.seeds, self.version = set(), None

    def pick(self, index):
        return self.branches[index % len(self.branches)]

    def sample(self, twins, text, count, step, **script):
        """Run a step on both twins. Returns their prompt, and what they should have recorded."""
        self.reply = ScriptedReply(text, logprob=-1.0 - len(self.seeds), **script)
        for session in twins:
            step(session)
        first, second = self.engine.requests[-2:]
        assert (first.inputs, first.params.seed) == (second.inputs, second.params.seed)
        if count:
            assert first.params.seed not in self.seeds
            self.seeds.add(first.params.seed)
        prompt = list(first.inputs["prompt_token_ids"])
        ids = [*self.tokenizer.encode(text), END][: min(count, LIMIT - len(prompt))]
        return prompt, tuple((token, self.reply.logprob, self.version) for token in ids)

    def prompt_of(self, chunk, turns):
        user = {"role": "user", "content": chunk}
        return {"messages": [user] if turns else [SYSTEM, user]} if self.is_chat else chunk

    def messages_of(self, turns):
        messages = [SYSTEM] if turns else []
        for turn in turns:
            messages.append({"role": "user", "content": turn.chunk})
            if turn.reply:
                text = self.tokenizer.decode(turn.reply, skip_special_tokens=True)
                messages.append({"role": "assistant", "content": text})
        return messages

    def add_turn(self, twins, turns, chunk, prompt, sampled):
        """The prompt must be the latest whole turns and the chunk, and extend its segment."""
        options = [[*turns[first:], Turn(chunk)] for first in range(len(turns) + 1)]
        if self.is_chat:
            flags = {"add_generation_prompt": bool(sampled), "tokenize": False}
            texts = [
                self.tokenizer.apply_chat_template(self.messages_of(o), **flags) for o in options
            ]
            assert self.tokenizer.decode(prompt) in texts
        else:
            encode = self.tokenizer.encode
            assert prompt in [[i for t in o for i in encode(t.chunk) + t.reply] for o in options]
        if turns and twins[0].turns[-1].segment == twins[0].turns[-2].segment:
            assert tuple(prompt[: len(turns[-1].context)]) == turns[-1].context
        turns.append(Turn(chunk, sampled, (*prompt, *(token for token, _, _ in sampled))))

    @rule(index=INDEXES, steps=st.lists(st.tuples(TEXTS, REPLIES, st.integers(0, 7)), max_size=4))
    def send_or_prefill(self, index, steps):
        for chunk, reply, budget in steps:
            self.send(*self.pick(index), chunk, reply, budget)

    def send(self, twins, turns, chunk, reply, budget):
        prompt, params = self.prompt_of(chunk, turns), SamplingParams(max_tokens=budget)
        sent = self.sample(twins, reply, budget, lambda session: session.complete(prompt, params))
        self.add_turn(twins, turns, chunk, *sent)

    @rule(index=INDEXES, chunk=TEXTS, reply=REPLIES)
    def interrupt(self, index, chunk, reply):
        twins, turns = self.pick(index)

        def step(session):
            stream = session.generate(self.prompt_of(chunk, turns), SamplingParams(max_tokens=7))
            next(stream)
            session.interrupt()
            assert [delta.finish_reason for delta in stream] == ["abort"]

        self.add_turn(twins, turns, chunk, *self.sample(twins, reply, 1, step, stall_after=1))

    @rule(index=INDEXES, reply=REPLIES, budget=st.integers(1, 7))
    def resume(self, index, reply, budget):
        twins, turns = self.pick(index)
        params = SamplingParams(max_tokens=budget)
        if not turns or turns[-1].reply[-1:] == [END]:
            with pytest.raises(InputError, match="nothing to resume"):
                twins[0].resume(params)
            return
        last = turns[-1]
        header = self.tokenizer.encode("<|im_start|>assistant\n")
        expected = [*last.context, *header * (self.is_chat and not last.reply)]
        if len(expected) >= LIMIT:
            with pytest.raises(ContextLengthError):
                twins[0].resume(params)
            return
        prompt, sampled = self.sample(twins, reply, budget, lambda session: session.resume(params))
        assert prompt == expected
        context = (*prompt, *(token for token, _, _ in sampled))
        turns[-1] = dataclasses.replace(last, sampled=last.sampled + sampled, context=context)

    @rule(index=INDEXES, dropped=st.integers(0, 6))
    def fork(self, index, dropped):
        twins, turns = self.pick(index)
        count = max(0, len(turns) - dropped)
        forks = [session.fork(turns=count if dropped else None) for session in twins]
        self.branches = [(forks, turns[:count]), *self.branches[:3]]

    @rule()
    def update_weights(self):
        self.version = f"step-{len(self.engine.updates)}"
        self.bridge.update_weights({"weight": torch.zeros(1)}, version=self.version)

    @rule(index=INDEXES)
    def save_and_load(self, index):
        twins, _ = self.pick(index)
        twins[0].save(self.path)
        twins[0] = self.bridge.load_session(self.path)

    @invariant()
    def each_session_is_its_turns(self):
        for (session, twin), turns in self.branches:
            assert session.turns == twin.turns
            assert len(session.turns) == len(turns)
            assert tuple(session.token_ids) == (turns[-1].context if turns else ())
            messages = self.messages_of(turns) if self.is_chat else []
            assert session.messages == messages
            trained = [
                (token, logprob, version, messages[message]["role"] if messages else None)
                for e in session.training_examples()
                for token, logprob, version, message, is_trained in zip(
                    e.token_ids,
                    e.logprobs,
                    e.policy_versions,
                    e.message_index,
                    e.loss_mask,
                    strict=True,
                )
                if is_trained
            ]
            role = "assistant" if self.is_chat else None
            assert trained == [(*one, role) for turn in turns for one in turn.sampled]

    def teardown(self):
        self.bridge.close()


@pytest.mark.parametrize("is_chat", [False, True], ids=["text", "chat"])
def test_no_sequence_of_steps_loses_or_repeats_a_sampled_id(
    load, reference_tokenizer, tmp_path, is_chat
):
    pre = load("smollm", max_model_len=LIMIT)
    run_state_machine_as_test(
        lambda: Rollouts(pre, reference_tokenizer, tmp_path / "session.json", is_chat),
        settings=settings(max_examples=settings().max_examples // 4, stateful_step_count=20),
    )
