"""Sessions over every real template, judged by `apply_chat_template` on the real conversation.

The judge shares nothing with the code under test. It knows each family's end tokens from the
list below, and finds a reply in a full rendering by the reply's own words.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

from promptwire import AsyncBridge, InputError, SamplingParams
from promptwire.testing import ScriptedEngine
from support.chat_templates import (
    WEATHER_TOOL,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
)

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

END_TOKENS = (
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "</assistant>"),
    *("<|return|>", "<|call|>", "<|end|>", "<|content_model_end_sampling|>", "</s>"),
)
# These families close the last turn of a chat with one token, and earlier turns with another.
LAST_TURN_ONLY = {"gptoss": ("<|return|>", "<|end|>"), "olmo3": ("</s>", "<|im_end|>")}
PARTS_ONLY = ("idefics2", "idefics3", "llava_next", "smolvlm")

QUESTIONS = ("Name a fruit.", "Name another.", "And a third?")
ANSWERS = ("An apple", "A banana", "A cherry")
CITY, FORECAST = "Lisbon", "Sunny all day"


class Judge:
    def __init__(self, name, template):
        self.name = name
        self.tokenizer = byte_tokenizer(template)

    def render(self, messages, *, tools=None, generation=False):
        """The reference's text, or `None` if the template refuses the chat."""
        if self.name in PARTS_ONLY:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        for attempt in (messages, [_with_json_arguments(message) for message in messages]):
            try:
                return self.tokenizer.apply_chat_template(
                    attempt, tools=tools, add_generation_prompt=generation, tokenize=False
                )
            except Exception:
                continue
        return None

    def turn(self, history, message, word, tools):
        """What the model writes for this message: its text through `word`, and the rest."""
        prompt = self.render(history, tools=tools, generation=True)
        whole = self.render([*history, message], tools=tools)
        start = next((i for i, char in enumerate(prompt) if whole[i] != char), len(prompt))
        if whole.rfind("<", 0, start) > whole.rfind(">", 0, start):
            start = whole.rfind("<", 0, start)
        if start < len(prompt) and "tool_calls" not in message:
            start = whole.rindex(word)
        end = whole.rindex(word) + len(word)
        rest = whole[end:]
        if self.name.startswith("glm"):
            opener = "<|observation|>" if "tool_calls" in message else "<|user|>"
            return whole[start:end], rest + opener
        return whole[start:end], rest[
            : min(rest.index(t) + len(t) for t in END_TOKENS if t in rest)
        ]

    def appended(self, full, word, sampled):
        """What a session must add after a reply that has `sampled` after `word`."""
        after = full.rpartition(word)[2]
        for family, (last, middle) in LAST_TURN_ONLY.items():
            if self.name.startswith(family):
                sampled = sampled.replace(last, middle)
        assert after.startswith(sampled), self.name
        return after[len(sampled) :]


class Run:
    """One session, beside the conversation that it stands for."""

    def __init__(self, judge, bridge, script, tools=None):
        self.judge, self.script, self.tools = judge, script, tools
        self.session = bridge.session()
        self.messages = []
        self.word = self.sampled = None

    def text(self, start=0, end=None):
        return self.judge.tokenizer.decode(self.session.token_ids[start:end])

    async def turn(self, message, reply, word, *, cut_short=False):
        judge = self.judge
        self.messages.append(message)
        full = judge.render(self.messages, tools=self.tools, generation=True)
        body, ending = judge.turn(self.messages, reply, word, self.tools)
        ending = "" if cut_short else ending
        ids = judge.tokenizer.encode(body + ending, add_special_tokens=False)
        # The model would ramble on if its end token did not stop it.
        self.script.append(ids + judge.tokenizer.encode("ramble", add_special_tokens=False))
        params = SamplingParams(max_tokens=len(ids) if cut_short else 1000)
        result = await self.session.complete({"messages": [message], "tools": self.tools}, params)

        assert result.token_ids == ids, judge.name
        turn = self.session.turns[-1]
        expected = full if self.word is None else judge.appended(full, self.word, self.sampled)
        assert self.text(turn.start, turn.reply_start) == expected, judge.name
        self.messages.append(reply)
        self.word, self.sampled = word, ending

    def outcome(self):
        """Whether the session is the template's own text, which the session must also know."""
        full = self.judge.render(self.messages, tools=self.tools)
        before, word, _ = full.rpartition(self.word)
        return "equal" if self.text() == before + word + self.sampled else "rewrites"


def _with_json_arguments(message):
    if "tool_calls" not in message:
        return message
    (call,) = message["tool_calls"]
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
    return message | {"tool_calls": [call | {"function": function}]}


async def three_turns(run, *, cut_short):
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        reply = {"role": "assistant", "content": answer}
        await run.turn({"role": "user", "content": question}, reply, answer, cut_short=cut_short)
    outcome = run.outcome()
    assert run.session.matches_template == (outcome == "equal"), run.judge.name
    return outcome


async def tool_turns(run):
    judge = run.judge
    question = {"role": "user", "content": "How is the weather?"}
    function = {"name": "get_weather", "arguments": {"city": CITY}}
    calls = [{"id": "a1b2c3d4e", "type": "function", "function": function}]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    result = {"role": "tool", "content": FORECAST, "tool_call_id": "a1b2c3d4e"}
    result["name"] = "get_weather"
    if FORECAST not in (judge.render([question, call, result], tools=run.tools) or ""):
        await run.turn(question, {"role": "assistant", "content": CITY}, CITY)
        before = run.session.token_ids
        with pytest.raises(InputError, match="the chat template (leaves out|raised)"):
            await run.session.complete({"messages": [result]})
        assert run.session.token_ids == before
        return "refused"

    if CITY not in judge.render([question, call], tools=run.tools):
        # The template does not print calls, so the model writes one as text.
        call = {"role": "assistant", "content": f"get_weather {CITY}"}
    await run.turn(question, call, CITY)
    await run.turn(result, {"role": "assistant", "content": ANSWERS[0]}, ANSWERS[0])
    follow_up = {"role": "user", "content": QUESTIONS[1]}
    await run.turn(follow_up, {"role": "assistant", "content": ANSWERS[1]}, ANSWERS[1])
    outcome = run.outcome()
    # With no response parser, a call cannot be rebuilt as one, so a true match may be missed.
    assert outcome == "equal" or not run.session.matches_template, judge.name
    return "equal" if run.session.matches_template else "rewrites"


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.fixture(scope="module")
def sweep(outcomes, tmp_path_factory):
    templates = trl_templates()

    async def run(name):
        if name not in outcomes:
            judge, script = Judge(name, templates[name]), []
            pre = preprocessor_for(judge.tokenizer, tmp_path_factory.mktemp("model"))
            async with AsyncBridge(
                pre, engine=ScriptedEngine(lambda _: script.pop(), chunk_size=999)
            ) as bridge:
                outcomes[name] = (
                    await three_turns(Run(judge, bridge, script), cut_short=False),
                    await three_turns(Run(judge, bridge, script), cut_short=True),
                    await tool_turns(Run(judge, bridge, script, [WEATHER_TOOL])),
                )
        return outcomes[name]

    return run


# One template for each way of ending a turn or printing a call. The others are marked slow.
QUICK = {"qwen3", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_1", "olmo3_instruct", "phi3"}
QUICK |= {"cohere2", "laguna", "deepseekv3", "mistral_large_4", "smollm2", "idefics3"}


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in trl_templates()
    ],
)
async def test_each_appended_text_is_what_the_template_puts_after_the_reply(sweep, name):
    ended, cut_short, _ = await sweep(name)
    assert {ended, cut_short} <= {"equal", "rewrites"}


@pytest.mark.slow
async def test_the_counts_reach_the_targets_and_are_those_in_the_docs(sweep):
    results = [await sweep(name) for name in trl_templates()]
    counts = [Counter(column) for column in zip(*results, strict=True)]
    assert len(results) == 108
    assert counts[0]["equal"] + counts[0]["rewrites"] >= 100
    assert counts[0]["equal"] >= 50

    page = (Path(__file__).parents[4] / "docs" / "chat-sessions.md").read_text(encoding="utf-8")
    for count in counts:
        assert f"| {count['equal']} | {count['rewrites']} | {count['refused']} |" in page, counts
