import dataclasses
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from promptwire import InputError, TrainingExample, collate
from support.chat_templates import assistant, user
from support.media_families import IMAGES, SMALL_TILES, TINY, assert_same_tensors, family, reference

CHATS = [
    {"messages": [user("Hi"), assistant("Hello.")]},
    {"messages": [user("Count to five."), assistant("One, two, three, four, five.")]},
]
ROW = {"token_ids": [5, 6], "loss_mask": [False, True]}


def with_images(images):
    parts = [{"type": "image", "image": image} for image in images]
    question = user([*parts, {"type": "text", "text": "What is this?"}])
    return [question, assistant([{"type": "text", "text": "Noise."}])]


def assert_same_batch(actual, expected):
    assert_same_tensors(dict(actual), dict(expected))


def test_rows_are_padded_on_the_right():
    longer = {"token_ids": [7, 8, 9], "loss_mask": [0, 1, 1], "logprobs": [0, -0.5, -2]}
    batch = collate([ROW, longer], pad_token_id=6)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 6], [7, 8, 9]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
        "labels": [[-100, 6, -100], [-100, 8, 9]],
        "loss_mask": [[False, True, False], [False, True, True]],
        "logprobs": [[0, 0, 0], [0, -0.5, -2]],
    }


def test_a_models_loss_is_the_mean_over_the_masked_tokens(pre, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    examples, losses = [pre.training_example(chat) for chat in CHATS], []
    for example in examples:
        ids = torch.tensor(example.token_ids)
        each = torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        losses.append(each[torch.tensor(example.loss_mask[1:])])
    loss = model(**collate(examples, pad_token_id=0)).loss
    torch.testing.assert_close(loss, torch.cat(losses).mean())


@pytest.mark.parametrize("name", [*TINY, "smolvlm"])
def test_media_is_batched_as_by_the_processor(name):
    pre, processor = family(name), reference(name)
    groups, options = [[], IMAGES[:1], [], IMAGES[1:]], SMALL_TILES if name == "smolvlm" else {}
    chats = [with_images(images) for images in groups]
    prompts = [{"messages": chat, "mm_processor_kwargs": options} for chat in chats]
    examples = [pre.training_example(prompt) for prompt in prompts]
    batch = collate(examples, pad_token_id=processor.tokenizer.pad_token_id)

    templates = [processor.chat_template, processor.tokenizer.chat_template]
    texts = processor.tokenizer.apply_chat_template(
        chats, chat_template=templates[0] or templates[1], tokenize=False
    )
    images = groups if name in ("smolvlm", "gemma3") else IMAGES
    padding = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    expected = processor(text=texts, images=images, **padding, **options)
    ours = ("labels", "loss_mask", "logprobs")
    assert_same_batch({key: value for key, value in batch.items() if key not in ours}, expected)

    if name in TINY:
        model = AutoModelForImageTextToText.from_pretrained(pre.model.name).eval()
        with torch.no_grad():
            losses = [model(**collate([example], pad_token_id=0)).loss for example in examples]
            torch.testing.assert_close(model(**batch).loss, torch.stack(losses).mean())


def test_examples_come_back_whole_from_datasets_map(tmp_path):
    import datasets

    pre, counts = family("qwen2_vl"), [0, 2, 0, 1]

    def example(count):
        return pre.training_example({"messages": with_images(IMAGES[:count])})

    expected = collate([example(count) for count in counts], pad_token_id=0)
    source = datasets.Dataset.from_dict({"count": counts})
    # The first rows that are written fix each column's type, and these have no media.
    rows = source.map(lambda row: example(row["count"]).to_dict(), writer_batch_size=1)
    assert_same_batch(collate(rows, pad_token_id=0), expected)
    assert_same_batch(collate(rows.with_format("torch"), pad_token_id=0), expected)
    nested = source.map(lambda row: dataclasses.asdict(example(row["count"] + 1)))
    expected = collate([example(count + 1) for count in counts], pad_token_id=0)
    assert_same_batch(collate(nested, pad_token_id=0), expected)


def collate_chats(pre, chats):
    return collate([pre.training_example(chat) for chat in chats], pad_token_id=0)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_examples_are_made_in_dataloader_workers(pre, method):
    expected = collate_chats(pre, CHATS)
    loader = torch.utils.data.DataLoader(
        CHATS,
        num_workers=1,
        multiprocessing_context=method,
        batch_size=None,
        collate_fn=pre.training_example,
        timeout=300,
    )
    assert_same_batch(collate(loader, pad_token_id=0), expected)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "examples is empty"),
        (ROW, "must be a list of examples"),
        ([[5, 6]], r"examples\[0\] must be a TrainingExample or a dict"),
        ([ROW, {"token_ids": [5]}], r"examples\[1\] has no loss_mask"),
        ([ROW | {"loss_mask": [True]}], "loss_mask has 1 entries, but token_ids has 2"),
        ([ROW | {"loss_mask": [0, 0.5]}], "only True and False"),
        ([ROW | {"logprobs": ["a", "b"]}], "logprobs must be a list of numbers"),
        ([ROW | {"token_ids": [5, -1]}], r"token_ids\[1\] stands for an embedding row"),
        ([ROW | {"mm_kwargs": b"broken"}], "mm_kwargs cannot be read"),
        ([ROW | {"mm_kwargs": {"x": [1]}}, ROW | {"mm_kwargs": {"x": [[1]]}}], "share a batch"),
    ],
)
def test_a_bad_example_is_refused(examples, message):
    with pytest.raises(InputError, match=message):
        collate(examples, pad_token_id=0)


def test_an_examples_lists_have_one_length_and_compare_by_value():
    def example(*logprobs):
        return TrainingExample(
            **ROW,
            message_index=[-1, 0],
            mm_kwargs={"x": torch.ones(2)},
            logprobs=list(logprobs),
            policy_versions=[None, "v1"],
        )

    assert example(0.0, math.nan) == example(0.0, float("nan")) != example(0.0, -1.0)
    with pytest.raises(InputError, match="logprobs has 1 entries"):
        example(0.0)
