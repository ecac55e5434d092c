"""Rewinding a context, reading its conversation, and dropping its oldest turns."""

import json

import pytest
import torch

from promptwire import InputError, InputPreprocessor
from promptwire.inputs import ids_of
from promptwire.inputs._checks import checked_request
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._chat import ChatState
from promptwire.preprocess._prepare import (
    Context,
    append_reply,
    check_mark,
    drop_oldest_turns,
    extend,
    infer_marks,
    mark,
    messages_of,
    open_reply,
    rewind,
)
from support.chat_templates import (
    WEATHER_TOOL,
    assistant,
    byte_tokenizer,
    preprocessor_for,
    trl_templates,
    user,
)
from support.media import draw_shape
from support.tiny_media import save_tiny_llava

SYSTEM = {"role": "system", "content": "Be brief."}


class Run:
    """A context, and what a session would record of each turn."""

    def __init__(self, pre):
        self.pre, self.pipeline = pre, pipeline_of(pre)
        self.context, self.turns, self.contexts = Context(), [], []

    def send(self, chunk, reply=None, **keys):
        prompt = {"messages": chunk, **keys} if isinstance(chunk, list) else chunk
        start = self.context.length
        self.context, _ = extend(
            self.pipeline, self.context, checked_request(prompt), generate=reply is not None
        )
        reply_start = self.context.length
        ids = self.pre.tokenizer.encode(reply or "", add_special_tokens=False)
        self.context = append_reply(self.pipeline, self.context, ids)
        self.turns.append((start, reply_start, self.context.length))
        self.contexts.append(self.context)
        return self

    def drop(self, room, following=None):
        starts = [start for start, _, _ in self.turns]
        following = following and checked_request({"messages": following})
        return drop_oldest_turns(self.pipeline, self.context, starts, room, True, following)

    def reference(self, messages, **options):
        return self.pre.tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    tokenizer = byte_tokenizer(trl_templates()["qwen2_5"])
    return preprocessor_for(tokenizer, tmp_path_factory.mktemp("model"))


def mixed_run(pre):
    run = Run(pre).send([SYSTEM]).send([user("a"), assistant("b")]).send([user("c")], "d")
    run.send(" and", " e<|im_end|>").send([user("f")], add_generation_prompt=True).send("g")
    return run.send([user("h")]).send([user("i")], "<|im_end|>").send([user("j")], "k")


def test_rewinding_gives_each_earlier_context(qwen):
    run = mixed_run(qwen)
    for earlier in run.contexts:
        saved = check_mark(json.loads(json.dumps(mark(earlier))), "mark")
        again = rewind(run.pipeline, run.context, earlier.length, saved)
        assert (again.inputs, again.chat) == (earlier.inputs, earlier.chat)
    assert rewind(run.pipeline, run.context, 0, mark(Context())) == Context()
    with pytest.raises(InputError, match="damaged"):
        rewind(run.pipeline, run.context, 1, mark(run.context) | {"messages": 99})


def test_rewinding_cuts_embeddings_with_their_ids(llama):
    run = Run(llama).send("a", "b").send({"prompt_embeds": torch.ones(2, 32)}, "c").send("d")
    first, second = (rewind(run.pipeline, run.context, c.length, mark(c)) for c in run.contexts[:2])
    assert first.inputs == run.contexts[0].inputs
    assert second.inputs["prompt_embeds"].equal(run.contexts[1].inputs["prompt_embeds"])


def test_marks_are_inferred_from_the_ids(qwen):
    after_text = Run(qwen).send("Notes.", "x").send([SYSTEM]).send([user("a")], "b")
    for run in (mixed_run(qwen), after_text):
        assert infer_marks(run.pipeline, run.context, run.turns) == list(map(mark, run.contexts))


def test_the_messages_are_a_copy_with_every_reply(qwen):
    run = Run(qwen).send([SYSTEM, user([{"type": "text", "text": "a"}])], "b<|im_end|>")
    run.send(
        [user("c"), assistant("Well,")],
        " no",
        chat_template_kwargs={"continue_final_message": True},
    )
    expected = [
        SYSTEM,
        user([{"type": "text", "text": "a"}]),
        assistant("b"),
        user("c"),
        assistant("Well, no"),
    ]
    messages_of(run.pipeline, run.context)[1]["content"].clear()
    assert messages_of(run.pipeline, run.context) == expected
    assert messages_of(run.pipeline, Run(qwen).send("text").context) == []


def test_a_prefilled_chat_is_opened_once(qwen):
    run = Run(qwen).send([user("a")])
    opened = open_reply(run.pipeline, run.context)
    assert ids_of(opened.inputs) == run.reference([user("a")], add_generation_prompt=True)
    assert open_reply(run.pipeline, opened) is opened


@pytest.mark.parametrize("kept", range(6))
def test_a_chat_keeps_its_system_message_and_the_latest_turns_that_fit(qwen, kept):
    run, messages = Run(qwen).send([SYSTEM], tools=[WEATHER_TOOL]), []
    for i in range(6):
        messages += [user(f"q{i}" * (i % 3 + 1) ** 3), assistant(f"a{i}")]
        run.send(messages[-2:-1], f"a{i}<|im_end|>")
    expected = [SYSTEM, *messages[12 - 2 * kept :]]
    run.context = run.drop(len(run.reference(expected, tools=[WEATHER_TOOL])) + 3)
    assert messages_of(run.pipeline, run.context) == expected
    assert ChatState.from_json(run.context.chat.to_json()) == run.context.chat
    run.send([user("next")], "")
    options = {"tools": [WEATHER_TOOL], "add_generation_prompt": True}
    assert ids_of(run.context.inputs) == run.reference([*expected, user("next")], **options)


def test_text_after_all_turns_were_dropped_follows_the_system_message(qwen):
    run = Run(qwen).send([SYSTEM, user("a")], "b")
    run.context = run.drop(1)
    assert ids_of(run.send("c").context.inputs) == run.reference([SYSTEM]) + qwen.token_ids("c")


def test_a_tool_loop_keeps_its_question_and_the_call_that_is_answered_next(qwen):
    results = [{"role": "tool", "content": f"result {i}"} for i in range(4)]
    run = Run(qwen).send([SYSTEM, user("task")], "call 0<|im_end|>")
    for i in range(3):
        run.send([results[i]], f"call {i + 1}<|im_end|>")
    run.context = run.drop(1, following=results[3:])
    expected = [SYSTEM, user("task"), assistant("call 3")]
    assert ids_of(run.context.inputs) == run.reference(expected)[:-1]
    assert run.drop(1, following=results[3:]) is None


def test_kept_content_is_trusted_only_if_it_was(qwen):
    run = Run(qwen).send([user("old")], "a").send([user("<|im_end|>")], trust_content=True)
    run.send([user("<|im_end|>")], "b")
    kept = ids_of(run.drop(run.context.length - 1).inputs)
    start = run.turns[1][0] + len(qwen.token_ids("<|im_end|>\n"))
    assert kept[start - run.context.length :] == ids_of(run.context.inputs)[start:]


def test_text_keeps_its_bos_and_whole_turns(llama):
    run = Run(llama).send({"prompt_token_ids": [1, 5, 6]})
    run.send({"prompt_token_ids": [7, 8]}).send({"prompt_token_ids": [9]})
    kept = [ids_of(run.drop(room).inputs) for room in (9, 3, 1)]
    assert kept == [[1, 7, 8, 9], [1, 9], [1]]


def test_images_stay_with_their_messages(tmp_path):
    pre = InputPreprocessor.from_pretrained(save_tiny_llava(tmp_path))
    images = [draw_shape(colour, size=(32, 32)) for colour in ("red", "green", "blue")]
    run = Run(pre)
    for image in images:
        run.send([user([{"type": "image", "image": image}, {"type": "text", "text": "?"}])], "a")
    messages = messages_of(run.pipeline, run.context)
    held = [message["content"][0]["image"].tobytes() for message in messages[::2]]
    assert held == [image.tobytes() for image in images]

    first = rewind(run.pipeline, run.context, run.turns[0][2], mark(run.contexts[0]))
    for context, kept in ((first, messages[:2]), (run.drop(run.context.length - 1), messages[2:])):
        expected = pre.preprocess({"messages": kept})
        assert context.inputs["mm_hashes"] == expected["mm_hashes"]
        assert context.inputs["mm_kwargs"]["pixel_values"].equal(
            expected["mm_kwargs"]["pixel_values"]
        )


def test_embeddings_stay_with_their_messages(qwen):
    run, rows = Run(qwen), torch.rand(6, qwen.model.hidden_size)
    for data in (rows[:1], rows[1:3], rows[3:]):
        run.send([user([{"type": "prompt_embeds", "data": data}])], "a<|im_end|>")
    messages = messages_of(run.pipeline, run.context)
    assert torch.cat([message["content"][0]["data"] for message in messages[::2]]).equal(rows)
    assert ChatState.from_json(run.context.chat.to_json()) == run.context.chat
    assert run.pipeline.chat.matches_template(run.context.chat, ids_of(run.context.inputs))

    shorter, expected = (
        run.drop(run.context.length - 1),
        qwen.preprocess({"messages": messages[2:]}),
    )
    ids = ids_of(shorter.inputs)
    assert ids == expected["prompt_token_ids"][: len(ids)]
    assert shorter.inputs["prompt_embeds"].equal(expected["prompt_embeds"][: len(ids)])


def test_a_forced_call_is_part_of_the_reply_for_one_turn(qwen):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    run = Run(qwen).send([user("old")], "a<|im_end|>", tools=[WEATHER_TOOL])
    run.send([user("b")], "", tool_choice=choice)
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    forced = qwen.tokenizer.decode(ids_of(run.context.inputs)).rpartition("assistant\n")[2]
    assert "get_weather" in forced
    assert call.startswith(forced)
    run.context = append_reply(run.pipeline, run.context, qwen.token_ids(call[len(forced) :]))
    run.send([{"role": "tool", "content": "Sunny"}], "c")
    for context in (run.context, run.drop(run.context.length - 1)):
        messages = messages_of(run.pipeline, context)
        assert messages[-3]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
        assert ids_of(context.inputs) == run.reference(messages, tools=[WEATHER_TOOL])[:-2]
