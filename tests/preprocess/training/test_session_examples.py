import itertools

from promptwire.inputs._checks import checked_request
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare import Context, append_reply, extend, messages_of
from promptwire.preprocess._training import context_example
from support.chat_templates import assistant, user
from support.media_families import IMAGES, assert_same_tensors, family


def play(pre, turns, first_trained=0):
    """The example and the context after turns, each a prompt and the text of its reply."""
    pipeline, context, mask = pipeline_of(pre), Context(), []
    for i, (prompt, reply) in enumerate(turns):
        checked = checked_request(prompt, "", pre.limits)
        context, _ = extend(pipeline, context, checked, with_tensors=False)
        mask += [False] * (context.length - len(mask))
        ids = pre.tokenizer.encode(reply, add_special_tokens=False)
        context = append_reply(pipeline, context, ids)
        mask += [i >= first_trained] * len(ids)
    return context_example(pipeline, context, mask, [0.0] * len(mask), [None] * len(mask)), context


def texts_by_message(pre, example):
    pairs = zip(example.message_index, example.token_ids, strict=True)
    return [
        (index, pre.decode([token for _, token in group], skip_special_tokens=False))
        for index, group in itertools.groupby(pairs, lambda pair: pair[0])
        if index >= 0
    ]


def test_each_token_points_to_its_message(pre):
    opening = [user("a"), assistant("Go on 😀"), user("ok")]
    turns = [({"messages": opening}, "ok<|im_end|>"), ({"messages": [user("ok")]}, "ok<|im_end|>")]
    # A new segment holds earlier replies, which are off its mask.
    for first_trained in (0, 1):
        example, context = play(pre, turns, first_trained)
        texts = ["a", "Go on 😀", "ok", "ok<|im_end|>", "ok", "ok<|im_end|>"]
        assert texts_by_message(pre, example) == list(enumerate(texts))
        assert len(messages_of(pipeline_of(pre), context)) == len(texts)


def test_a_session_without_a_chat_has_no_messages(pre):
    example, _ = play(pre, [("One, two,", " three")])
    assert set(example.message_index) == {-1}
    assert example.loss_mask[-2:] == [False, True]


def test_the_medias_tensors_are_made_for_a_session_that_has_none():
    pre = family("qwen2_vl")
    first, second = (user([{"type": "image", "image": image}]) for image in IMAGES[:2])
    turns = [
        ({"messages": [first]}, "One.<|im_end|>"),
        ({"messages": [second]}, "Two.<|im_end|>\n"),
    ]
    example, _ = play(pre, turns)
    chat = [first, assistant("One."), second, assistant("Two.")]
    inputs = pre.preprocess({"messages": chat, "add_generation_prompt": False})
    assert example.token_ids == inputs["prompt_token_ids"]
    assert_same_tensors(example.mm_kwargs, inputs["mm_kwargs"])
    for (offset, length), index in zip(inputs["mm_placeholders"]["image"], [0, 2], strict=True):
        assert example.message_index[offset : offset + length] == [index] * length
