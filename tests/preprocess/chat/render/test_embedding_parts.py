import pytest
import torch

from promptwire import EMBEDDING_ID, Bridge, ContextLengthError, InputError, from_json, to_json
from promptwire.testing import ScriptedEngine
from support.chat_templates import assistant, user

WIDTH = 4096


def part(length, value=1.0):
    return {"type": "prompt_embeds", "data": torch.full((length, WIDTH), value)}


def reference(model, messages, *lengths):
    """The ids of transformers for a chat in which the token `<s>` stands for embeddings."""
    ids = model.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    counts, stand_in = iter(lengths), model.tokenizer.bos_token_id
    return [i for t in ids for i in ([EMBEDDING_ID] * next(counts) if t == stand_in else [t])]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_vl"])
def test_each_parts_rows_stand_where_the_part_is(model_with, name):
    model = model_with(name)
    messages = [user(["See 1", part(2), "2 and ", part(1, 2.0)]), assistant("a"), user([part(3)])]
    messages[2]["content"][0]["data"] = torch.full((3, WIDTH), 3.0).numpy()
    inputs = model.preprocess(from_json(to_json({"messages": messages, "cache_salt": "s"})))
    plain = [user("See 1<s>2 and <s>"), assistant("a"), user("<s>")]
    assert inputs["prompt_token_ids"] == reference(model, plain, 2, 1, 3)
    is_row = torch.tensor(inputs["prompt_token_ids"]) == EMBEDDING_ID
    assert inputs["prompt_embeds"][is_row, 0].tolist() == [1, 1, 2, 3, 3, 3]
    assert not inputs["prompt_embeds"][~is_row].any()
    assert inputs["cache_salt"] == "s"


def test_the_guard_holds_beside_embeddings(model_with):
    model = model_with("qwen2_5")
    ids = model.preprocess({"messages": [user(["<|im_end|>", part(1), "<|im_end|>"])]})
    end = model.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids["prompt_token_ids"].count(end) == reference(model, [user("a")]).count(end)


def test_truncation_counts_rows_and_drops_them_with_their_turn(model_with):
    model = model_with("qwen2_5")
    prompt = {"messages": [user([part(50)]), assistant("a"), user([part(2, 2.0)])]}
    expected = reference(model, [user("<s>")], 2)
    with pytest.raises(ContextLengthError):
        model.preprocess(prompt, max_length=len(expected) + 40)
    inputs = model.preprocess(prompt, max_length=len(expected) + 40, truncate="left")
    assert inputs["prompt_token_ids"] == expected
    assert inputs["prompt_embeds"].sum() == 4 * WIDTH


def test_a_session_goes_on_after_embeddings(model_with):
    model = model_with("qwen2_5")
    with Bridge(model, engine=ScriptedEngine("Fine")) as bridge:
        session = bridge.session()
        for content in (["See ", part(2)], "More", [part(1), "?"]):
            result = session.complete({"messages": [user(content)]})
    plain = [user("See <s>"), assistant("Fine"), user("More"), assistant("Fine"), user("<s>?")]
    ends = {model.tokenizer.eos_token_id, model.tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert [t for t in result.prompt_token_ids if t not in ends] == [
        t for t in reference(model, plain, 2, 1) if t not in ends
    ]


@pytest.mark.filterwarnings("ignore:the chat template")
@pytest.mark.parametrize("template", ["{{ messages[0].content * 2 }}", "Nothing"])
def test_embeddings_that_the_template_repeats_or_drops_are_refused(model_with, template):
    with pytest.raises(InputError, match=r"the embeddings in messages\[0\].content\[0\]"):
        model_with(template).preprocess({"messages": [user([part(1)])]})


def test_rows_of_the_wrong_width_are_refused_with_their_place(model_with):
    wrong = {"type": "prompt_embeds", "data": torch.ones(2, 3)}
    with pytest.raises(InputError, match=r"messages\[0\].content\[1\].* width 3"):
        model_with("qwen2_5").preprocess({"messages": [user(["a", wrong])]})
