"""Which turn a history continues. The reference is what the engine was sent and what it sampled."""

import asyncio
import gc
import json
import tracemalloc

import pytest

from promptwire.server import RequestLimits
from promptwire.testing import ScriptedReply
from support.chat_templates import assistant, user
from support.openai_server import TOOLS, call_text, client_for, serve_openai, thinking
from support.scripted import until

HI = [user("Hi")]


def contents(server):
    return [[message["content"] for message in t.messages] for t in server.trajectories()]


def sampled(trajectory):
    (example,) = trajectory.training_examples()
    return [token for token, on in zip(example.token_ids, example.loss_mask, strict=True) if on]


def trained_texts(server, pre):
    return [pre.decode(sampled(trajectory)) for trajectory in server.trajectories()]


def rewritten(message):
    """As a framework in another language might send a message back."""
    function = message.tool_calls[0].function
    arguments = {key: int(value) for key, value in reversed(json.loads(function.arguments).items())}
    call = {"id": "mine", "index": 0, "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": [], "name": "agent", "tool_calls": [call]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("resend", [lambda m: m, lambda m: m.model_dump(), rewritten])
async def test_an_agents_turns_are_appended_to_the_ids_that_were_sampled(qwen, resend, stream):
    replies = [thinking("Add.", call_text(a=1.0, b=2)), thinking("Done.", "3"), "Welcome."]
    async with serve_openai(qwen, replies, record=True) as server:

        async def ask(messages):
            if not stream:
                return (await server.chat(messages, tools=TOOLS)).choices[0].message
            completions = server.client.chat.completions
            async with completions.stream(model="any", messages=messages, tools=TOOLS) as events:
                return (await events.get_final_completion()).choices[0].message

        first = await ask(HI)
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
        messages = [*HI, resend(first), result]
        await ask([*messages, assistant((await ask(messages)).content + "\n"), user("Thanks")])

    (trajectory,) = server.trajectories()
    (example,) = trajectory.training_examples()
    for request in server.engine.requests:
        ids = request.inputs["prompt_token_ids"]
        assert example.token_ids[: len(ids)] == ids
    assert sampled(trajectory) == qwen.token_ids("<|im_end|>".join([*replies, ""]))
    roles = [message["role"] for message in trajectory.messages]
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert (trajectory.messages[3]["reasoning_content"], trajectory.tools) == ("Done.", TOOLS)


async def test_tool_choice_may_change_within_a_trajectory(qwen):
    named = {"type": "function", "function": {"name": "add"}}
    async with serve_openai(qwen, ["A", "B", "C"], record=True) as server:
        await server.chat(HI, tools=TOOLS)
        second = [*HI, assistant("A"), user("2")]
        await server.chat(second, tools=TOOLS, tool_choice="none")
        await server.chat([*second, assistant("B"), user("3")], tools=TOOLS, tool_choice=named)
    assert trained_texts(server, qwen) == ["ABC"]
    forced = server.engine.requests[-1]
    prompt = qwen.decode(forced.inputs["prompt_token_ids"], skip_special_tokens=False)
    assert forced.params.structured_outputs or "<tool_call>" in prompt.rpartition("assistant")[2]


async def test_retries_edits_and_choices_are_branches(pre):
    async with serve_openai(pre, list("ABCDEFGH"), record=True) as server:
        await server.chat(HI)
        second = [*HI, assistant("A"), user("2")]
        await server.chat(second)
        await server.chat([*second, assistant("B"), user("3")])
        await server.chat(second)
        await server.chat([*second, assistant("edited"), user("3")])
        await server.chat([*HI, assistant("never ours"), user("2")])
        await server.chat([*second, assistant("D"), user("3")], n=2)
    texts = trained_texts(server, pre)
    assert (texts[0], sorted(texts[1:3]), texts[3:]) == ("ABC", ["ADG", "ADH"], ["AE", "F"])
    assert contents(server)[3] == ["Hi", "A", "2", "edited", "3", "E"]


async def test_agents_with_one_opening_and_one_reply_stay_apart(pre):
    # The same text, sampled as one id and as two.
    spellings = [pre.token_ids("Hello"), pre.token_ids("He") + pre.token_ids("llo")]
    replies = [*spellings, *[ScriptedReply("Bye", delay=0.02)] * 2]
    async with serve_openai(pre, replies, record=True) as server, client_for(server.url) as other:
        await server.chat(HI)
        await other.chat.completions.create(model="any", messages=HI)
        history = [*HI, assistant("Hello")]
        await asyncio.gather(
            server.chat([*history, user("first")]),
            other.chat.completions.create(model="any", messages=[*history, user("second")]),
        )
    assert [texts[2] for texts in contents(server)] == ["first", "second"]
    for trajectory, ids in zip(server.trajectories(), spellings, strict=True):
        assert sampled(trajectory)[: len(ids)] == ids


@pytest.mark.filterwarnings("ignore:the chat template leaves out reasoning")
async def test_reasoning_that_is_sent_back_picks_its_turn_and_an_edit_of_it_none(qwen):
    replies = [thinking("One.", "Hi"), thinking("Two.", "Hi"), "A", "B"]
    async with serve_openai(qwen, replies, record=True) as server:
        await server.chat(HI)
        await server.chat(HI)
        for reasoning in ("One.", "Edited."):
            await server.chat([*HI, assistant("Hi", reasoning=reasoning), user("More")])
    found = [(t.messages[1]["reasoning_content"], len(t.messages)) for t in server.trajectories()]
    assert found == [("One.", 4), ("Two.", 2), ("Edited.", 4)]
    assert trained_texts(server, qwen)[2] == "B"


@pytest.mark.parametrize(
    "change",
    [
        {"cache_salt": "other"},
        {"tools": TOOLS},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
async def test_other_settings_start_a_new_trajectory(qwen, change):
    async with serve_openai(qwen, ["A", "B"], record=True) as server:
        await server.chat(HI)
        await server.chat([*HI, assistant("A"), user("2")], extra_body=change)
    assert trained_texts(server, qwen) == ["A", "B"]


async def test_a_session_that_cannot_go_on_starts_a_new_trajectory(qwen):
    # The session keeps the reasoning, and so is full. A new rendering drops it.
    limits = RequestLimits(max_input_tokens=200)
    async with serve_openai(
        qwen, [thinking("m" * 300, "A"), "B"], record=True, limits=limits
    ) as server:
        await server.chat(HI)
        await server.chat([*HI, assistant("A"), user("2")])
    assert contents(server) == [["Hi", "A"], ["Hi", "A", "2", "B"]]
    assert trained_texts(server, qwen)[1] == "B"


async def test_a_hang_up_records_nothing_and_a_cut_reply_goes_on(pre):
    replies = ["One. Two", ScriptedReply("Lost reply", stall_after=1), "B"]
    async with serve_openai(pre, replies, record=True) as server:
        await server.chat(HI, stop=".")
        second = [*HI, assistant("One"), user("2")]
        await (await server.chat(second, stream=True)).close()
        await until(lambda: not server.engine.active)
        await server.chat(second)
    assert trained_texts(server, pre) == ["One.B"]


async def test_a_continued_message_is_one_message_afterwards(pre):
    async with serve_openai(pre, [" there", "B"], record=True) as server:
        await server.chat([*HI, assistant("Hello")], extra_body={"continue_final_message": True})
        await server.chat([*HI, assistant("Hello there"), user("2")])
    assert contents(server) == [["Hi", "Hello there", "2", "B"]]
    assert trained_texts(server, pre) == [" thereB"]


async def test_a_turn_that_outlives_a_clearing_keeps_its_history(pre):
    def replies():
        yield "A"
        server.trajectories(clear=True)
        yield from "BC"

    async with serve_openai(pre, replies(), record=True) as server:
        await server.chat(HI)
        second = [*HI, assistant("A"), user("2")]
        await server.chat(second)
        await server.chat([*second, assistant("B"), user("3")])
        assert trained_texts(server, pre) == ["ABC"]
        assert len(server.trajectories(clear=True)) == 1
        assert server.trajectories() == []


async def test_memory_stays_within_the_limit_and_the_idlest_go_first(pre, caplog):
    limit, reply = 1_000_000, "word " * 200
    async with serve_openai(pre, lambda _: reply, record=True, record_memory=limit) as server:
        await server.chat(HI)
        tracemalloc.start()
        try:
            for i in range(12):
                opening = [user(f"{i} " + "question " * 1000)]
                await server.chat(opening)
                await server.chat([*opening, assistant(reply), user("More")])
            kept = [int(texts[0].split()[0]) for texts in contents(server)]
            server.engine.requests.clear()
            gc.collect()
            before, _ = tracemalloc.get_traced_memory()
            server.trajectories(clear=True)
            gc.collect()
            held = before - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert limit / 10 < held < limit
    assert kept == list(range(12 - len(kept), 12))
    assert server.dropped_trajectories == 13 - len(kept)
    assert caplog.text.count("record_memory") == 1
