"""Sessions beside the conversations that they stand for, judged by `apply_chat_template`.

The judge shares nothing with the code under test. It knows the end tokens from the list below, and
finds a reply in a full rendering by the reply's own words.
"""

import json
import re

from promptwire import InputError, SamplingParams
from support.chat_templates import WEATHER_TOOL, assistant, byte_tokenizer, user

END_TOKENS = (
    *("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "</assistant>"),
    *("<|return|>", "<|call|>", "<|end|>", "<|content_model_end_sampling|>", "</s>", "<|eom_id|>"),
    *("<|assistant_end|>", "<|tools_suffix|>", "<|end_of_msg|>", "<|ifm|im_end|>", "<seed:eos>"),
    *("<|message_sep|>", "<|end_of_text|>", "<end_of_sentence>", "<|eom|>", "<|role_end|>"),
)
_END = re.compile("|".join(map(re.escape, END_TOKENS)))
_TOKEN = re.compile(r"\s*</?[\w|｜▁:]+>")
TIME_TOOL = {"type": "function", "function": WEATHER_TOOL["function"] | {"name": "get_time"}}


class Judge:
    """One template, with the least that it needs in order to render a chat."""

    def __init__(self, template):
        self.tokenizer = byte_tokenizer(template)
        self.tokenizer.add_tokens(re.findall(r"</?\w+:\w+>", template), special_tokens=True)
        self.tools, self.variables, self.fields, self.parts = None, {}, {}, False
        for name, value in (
            ("tools", None),
            ("parts", True),
            ("fields", {"reasoning_content": ""}),
            ("tools", [WEATHER_TOOL]),
            ("variables", {"functions": "[]", "datetime": "today"}),
        ):
            before = getattr(self, name)
            setattr(self, name, value)
            if "Reply" in (self.render([user("Hi"), assistant("Reply")], self.tools) or ""):
                break
            setattr(self, name, before)

    def render(self, messages, tools, *, generation=False):
        """The reference's text, or `None` if the template refuses the chat."""
        messages = [self.fields | m if m["role"] == "assistant" else m for m in messages]
        if self.parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        options = {"tools": tools, "add_generation_prompt": generation, **self.variables}
        for attempt in (messages, [_with_json_arguments(message) for message in messages]):
            try:
                return self.tokenizer.apply_chat_template(attempt, tokenize=False, **options)
            except Exception:
                continue
        return None

    def turn(self, history, reply, following, word, tools):
        """What the model writes for a reply: its text through `word`, and the rest."""
        prompt = self.render(history, tools, generation=True)
        whole = self.render([*history, reply], tools)
        start = next((i for i, char in enumerate(prompt) if whole[i : i + 1] != char), len(prompt))
        if whole.rfind("<", 0, start) > whole.rfind(">", 0, start):
            start = whole.rfind("<", 0, start)
        if start < len(prompt):
            # The template prints earlier text otherwise now, so find the reply by its own words.
            asked = history[-1]["content"]
            start = max(start, whole.rfind(asked) + len(prompt) - prompt.rfind(asked))
            if "tool_calls" not in reply:
                start = whole.rindex(word)
                start = whole.rfind(reply.get("thinking", word), 0, start + len(word)) % (start + 1)
        end = whole.rindex(word) + len(word)
        body, last = whole[start:end], whole[end:]
        middle = self.render([*history, reply, *following], tools).rpartition(word)[2]
        if match := _END.search(last):
            # Some turns end with two of the tokens.
            second = re.compile(rf"\s*(?:{_END.pattern})").match(last, match.end())
            is_double = second and second[0] in middle.partition(following[0]["content"])[0]
            return body, last[: (second if is_double else match).end()]
        if match := re.search(
            rf"\s*(?:{_END.pattern})", middle.partition(following[0]["content"])[0]
        ):
            return body, last + match[0]
        opener = _TOKEN.match(middle, len(last)) if middle.startswith(last) else None
        return body, last + opener[0] if opener else last.rstrip()

    def appended(self, full, word, sampled):
        """What a session must add after a reply that has `sampled` after `word`."""
        after = full.rpartition(word)[2]
        if after.startswith(sampled):
            return after[len(sampled) :]
        # The template prints this turn's end otherwise once it is history.
        tokens = _END.findall(sampled)
        closer = tokens[-1] if tokens[-1] in after[: len(sampled) + 40] else _END.search(after)[0]
        return after.partition(closer)[2]


def _assert_equal(actual, expected):
    assert actual == expected, f"{actual[-400:]!r} is not {expected[-400:]!r}"


def _with_json_arguments(message):
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


class Run:
    """One session, beside the conversation that it stands for."""

    def __init__(self, judge, bridge, script, tools=None):
        self.judge, self.script, self.tools = judge, script, tools or judge.tools
        self.session = bridge.session()
        self.messages = []
        self.word = self.sampled = None

    def text(self, start=0, end=None):
        return self.judge.tokenizer.decode(self.session.token_ids[start:end])

    async def turn(self, messages, reply, word, following=None, *, cut_short=False):
        judge = self.judge
        self.messages += messages
        full = judge.render(self.messages, self.tools, generation=True)
        body, ending = judge.turn(
            self.messages, reply, following or [user("Next")], word, self.tools
        )
        ending = "" if cut_short else ending
        ids = judge.tokenizer.encode(body + ending, add_special_tokens=False)
        # The model would ramble on if its end token did not stop it.
        self.script.append(ids + judge.tokenizer.encode("ramble", add_special_tokens=False))
        params = SamplingParams(max_tokens=1000 if ending.endswith(">") else len(ids))
        prompt = {
            "messages": messages,
            "tools": self.tools,
            "chat_template_kwargs": judge.variables,
        }
        result = await self.session.complete(prompt, params)

        _assert_equal(judge.tokenizer.decode(result.token_ids), body + ending)
        turn = self.session.turns[-1]
        expected = full if self.word is None else judge.appended(full, self.word, self.sampled)
        _assert_equal(self.text(turn.start, turn.reply_start), expected)
        self.messages.append(reply)
        self.word, self.sampled = word, ending

    def outcome(self):
        """Whether the session is the template's own text, which the session must also know."""
        before, word, _ = self.judge.render(self.messages, self.tools).rpartition(self.word)
        is_equal = self.text() == before + word + self.sampled
        assert self.session.matches_template == is_equal
        return "equal" if is_equal else "other"


async def three_turns(run, *, cut_short=False, reasoning=False):
    for i, answer in enumerate(("An apple", "A banana", "A cherry")):
        thought = (
            dict.fromkeys(("thinking", "reasoning_content"), f"Thought {i}") if reasoning else {}
        )
        reply = assistant(answer, **thought)
        await run.turn([user(f"Name fruit {i}.")], reply, answer, cut_short=cut_short)
    return run.outcome()


async def tool_turns(run, count):
    """Two rounds of `count` calls, whose results come in reverse order, and two answers."""
    judge, messages = run.judge, [user("How is the weather?")]
    if judge.render(messages, run.tools) is None:
        return "refused"
    for cities in (("Lisbon", "Porto")[:count], ("Oslo", "Bergen")[:count]):
        calls, results = [], []
        for city, name in zip(cities, ("get_weather", "get_time"), strict=False):
            call_id = f"id{len(city)}{ord(city[0]):06}"
            function = {"name": name, "arguments": {"city": city}}
            calls.append({"id": call_id, "type": "function", "function": function})
            result = {"role": "tool", "content": f"Sunny {call_id[::-1]}", "name": name}
            results.insert(0, result | {"tool_call_id": call_id})
        reply = assistant("", tool_calls=calls)
        chat = [*run.messages, *messages, reply]
        if results[0]["content"] not in (judge.render([*chat, *results], run.tools) or ""):
            return await _refuses_results(run, messages, results) if count == 1 else "refused"
        if cities[-1] not in judge.render(chat, run.tools):
            if count > 1:
                return "refused"
            # The template does not print calls, so the model writes one as text.
            reply = assistant(f"get_weather {cities[-1]}")
        await run.turn(messages, reply, cities[-1], results)
        messages = results
    await run.turn(messages, assistant("An apple"), "An apple")
    await run.turn([user("Name another.")], assistant("A banana"), "A banana")
    return run.outcome()


async def _refuses_results(run, messages, results):
    await run.turn(messages, assistant("Lisbon"), "Lisbon")
    before = run.session.token_ids
    try:
        await run.session.complete({"messages": results})
    except InputError as error:
        assert re.search("the chat template (leaves out|raised)", str(error))
        assert run.session.token_ids == before
        return "refused"
    raise AssertionError("the session took a result that the template does not print")
