import contextlib

import pytest

from promptwire import Bridge, SamplingParams
from promptwire.preprocess import pipeline_of
from promptwire.testing import ScriptedEngine


class Talk:
    """A session whose model says exactly what it is told to."""

    def __init__(self, model):
        self.model, self._script = model, []
        self.bridge = Bridge(model, engine=ScriptedEngine(lambda _: self._script, chunk_size=999))
        self.session = self.bridge.session()

    def send(self, messages, reply="", **keys):
        """The text that is appended before the reply."""
        encode = self.model.tokenizer.encode
        self._script = encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        prompt = messages if isinstance(messages, str) else {"messages": messages, **keys}
        result = self.session.complete(prompt, SamplingParams(max_tokens=len(self._script)))
        assert result.token_ids == self._script
        turn = self.session.turns[-1]
        return self.model.tokenizer.decode(self.session.token_ids[turn.start : turn.reply_start])

    def stops_at(self, messages, reply, **keys):
        """The text that is sampled of a model that would say `reply`, and then ramble on."""
        self._script = self.model.tokenizer.encode(f"{reply}ramble", add_special_tokens=False)
        result = self.session.complete({"messages": messages, **keys})
        return self.model.tokenizer.decode(result.token_ids)

    def status(self):
        state = self.session._state.transcript.context.chat
        return pipeline_of(self.model).chat.template_status(state, self.session.token_ids)

    def reference(self, messages, **options):
        options = {"add_generation_prompt": True} | options
        return self.model.tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture
def talk(model_with):
    with contextlib.ExitStack() as stack:

        def start(model):
            talk = Talk(model_with(model) if isinstance(model, str) else model)
            stack.enter_context(talk.bridge)
            return talk

        yield start
