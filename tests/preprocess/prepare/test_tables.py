import io

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from promptwire import InputError, InputPreprocessor
from support.media import noise_image
from support.media_families import family, image_prompt
from support.models import SMOLLM

TEMPLATE = "{{ a is defined }} {{ b is defined }} {{ messages[0].content }}"
MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPTS = [
    {"prompt": "One"},
    {"prompt": "Two", "cache_salt": "s"},
    {"prompt_token_ids": [5, 6]},
    {"messages": MESSAGES, "chat_template_kwargs": {"a": True}, "add_generation_prompt": False},
    {"messages": MESSAGES, "chat_template_kwargs": {"b": "x"}},
]


def arrow(rows):
    return pyarrow.Table.from_struct_array(pyarrow.array(rows))


def through_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(arrow(rows), file)
    return pandas.read_parquet(file)


def dataset(rows):
    return datasets.Dataset(arrow(rows))


TABLES = {
    "arrow": arrow,
    "record batch": lambda rows: arrow(rows).to_batches()[0],
    "pandas": pandas.DataFrame,
    "pandas from parquet": through_parquet,
    "dataset": dataset,
    "dataset as pandas": lambda rows: dataset(rows).with_format("pandas"),
    "iterable dataset": lambda rows: dataset(rows).to_iterable_dataset(),
}


@pytest.fixture(scope="module")
def templated():
    return InputPreprocessor.from_pretrained(SMOLLM, chat_template=TEMPLATE)


@pytest.mark.parametrize("kind", TABLES)
def test_each_row_is_the_prompt_that_it_was_before_the_table(templated, kind):
    expected = [templated.preprocess(prompt) for prompt in PROMPTS]
    assert templated.preprocess_batch(TABLES[kind](PROMPTS)) == expected


@pytest.mark.parametrize("kind", TABLES)
def test_an_unknown_column_is_refused(templated, kind):
    with pytest.raises(InputError, match=r"unknown column 'answer' in prompts\[0\].*leave it out"):
        templated.preprocess_batch(TABLES[kind]([{"prompt": "2+2=", "answer": "4"}]))


def test_one_column_is_a_batch_too(templated):
    expected = templated.preprocess_batch(["One", "Two"])
    for make in (arrow, pandas.DataFrame, dataset):
        assert templated.preprocess_batch(make(PROMPTS[:2])["prompt"]) == expected


def test_two_columns_of_one_name_are_refused(templated):
    with pytest.raises(InputError, match="2 columns named 'prompt'"):
        templated.preprocess_batch(pandas.DataFrame([["a", "b"]], columns=["prompt"] * 2))


@pytest.mark.parametrize("make", [arrow, through_parquet, dataset])
def test_a_row_may_hold_embeddings(llama, make):
    rows = [[0.5] * 32, [0.25] * 32]
    (inputs,) = llama.preprocess_batch(make([{"prompt_embeds": rows}]))
    assert inputs["prompt_embeds"].tolist() == rows


@pytest.mark.parametrize("make", [arrow, through_parquet, dataset])
def test_rows_with_and_without_images_share_a_table(make):
    image = noise_image()
    stored = datasets.Image().encode_example(image)
    text, with_image = family("llava").preprocess_batch(make([PROMPTS[0], image_prompt(stored)]))
    assert text["type"] == "token"
    assert with_image["mm_data"]["image"] == [image]
