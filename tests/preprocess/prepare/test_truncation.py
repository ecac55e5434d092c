import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptwire import ContextLengthError, InputError
from promptwire.inputs._processed import prompt_side
from promptwire.preprocess._tokenize.tokenizer import LONG_TEXT_CHARS
from support.tokenizer_families import PROSE

sides = st.sampled_from(["left", "right"])


def truncated_by_transformers(tokenizer, side, *texts, max_length):
    before, tokenizer.truncation_side = tokenizer.truncation_side, side
    try:
        return tokenizer(*texts, truncation=True, max_length=max_length)
    finally:
        tokenizer.truncation_side = before


@pytest.fixture(scope="module", params=["pre", "llama", "t5", "bart", "bert"])
def any_pre(request):
    return request.getfixturevalue(request.param)


@given(size=st.integers(4, 200), max_length=st.integers(3, 40), side=sides)
def test_truncation_keeps_the_special_tokens_and_counts_what_went(any_pre, size, max_length, side):
    text, tokenizer = PROSE[:size], any_pre.tokenizer
    whole = tokenizer.encode(text)
    expected = truncated_by_transformers(tokenizer, side, text, max_length=max_length).input_ids
    for prompt in (text, whole):
        inputs = prompt_side(any_pre.preprocess(prompt, max_length=max_length, truncate=side))
        assert inputs["prompt_token_ids"] == expected
        assert inputs.get("truncated_tokens") == (len(whole) - len(expected) or None)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_to_the_ids_of_the_plain_path(any_pre, side):
    text = (PROSE * 10)[: LONG_TEXT_CHARS + 999]
    whole = any_pre.tokenizer.encode(text, verbose=False)
    inputs = prompt_side(any_pre.preprocess(text, max_length=20, truncate=side))
    assert inputs == prompt_side(any_pre.preprocess(whole, max_length=20, truncate=side))
    assert inputs["truncated_tokens"] == len(whole) - 20
    with pytest.raises(ContextLengthError, match=f"has {len(whole)} tokens"):
        any_pre.preprocess(text)


def test_ten_megabytes_of_text_take_a_few_bytes_a_token(pre):
    text = "word " * 2_000_000
    tracemalloc.start()
    try:
        inputs = pre.preprocess(text, max_length=8, truncate="right")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert inputs["truncated_tokens"] == 2_000_001 - 8
    assert peak < 6 * 2_000_000


def test_ids_without_the_special_tokens_are_cut_plainly_with_their_types(bert):
    prompt = {"prompt_token_ids": [5, 6, 7, 8], "token_type_ids": [0, 0, 1, 1]}
    inputs = bert.preprocess(prompt, max_length=3, truncate="left")
    assert (inputs["prompt_token_ids"], inputs["token_type_ids"]) == ([6, 7, 8], [0, 1, 1])


def test_truncation_with_no_max_length_cuts_to_the_models_limit(llama):
    assert len(llama.token_ids(PROSE, truncate="left")) == 64


def test_a_length_with_no_room_beside_the_special_tokens_is_refused(bert):
    with pytest.raises(ContextLengthError, match="no room"):
        bert.preprocess("a b c", max_length=2, truncate="left")


@pytest.mark.parametrize(
    "options",
    [
        {"max_lenght": 5},
        {"max_length": 0},
        {"max_length": True},
        {"max_length": 2.0},
        {"truncate": True},
    ],
)
def test_a_wrong_option_is_refused_by_name(pre, options):
    for call in (
        lambda: pre.preprocess("a", **options),
        lambda: pre.preprocess_batch([], **options),
    ):
        with pytest.raises(InputError, match=next(iter(options))):
            call()


def test_threads_that_truncate_do_not_affect_those_that_do_not(bert):
    text = PROSE[:500]
    whole = bert.tokenizer.encode(text)

    def ids(index):
        options = {"max_length": 5, "truncate": "right"} if index % 2 else {}
        return bert.token_ids(text, **options)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ids, range(200)))
    assert results == [whole, whole[:4] + whole[-1:]] * 100


def chat_of(turns):
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in turns:
        messages.append({"role": "user", "content": f"Question {turn}" + " more" * (turn % 3)})
        messages.append({"role": "assistant", "content": f"Answer {turn}"})
    return [*messages, {"role": "user", "content": "Last?"}]


@given(max_length=st.integers(1, 250), side=sides)
def test_a_chat_loses_its_oldest_turns_and_no_more(pre, reference_tokenizer, max_length, side):
    def ids(messages):
        return reference_tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    candidates = [ids(chat_of(range(first, 9))) for first in range(10)]
    fitting = [candidate for candidate in candidates if len(candidate) <= max_length]
    chat = {"messages": chat_of(range(9))}
    if not fitting:
        with pytest.raises(ContextLengthError, match="last turn"):
            pre.preprocess(chat, max_length=max_length, truncate=side)
        return
    inputs = pre.preprocess(chat, max_length=max_length, truncate=side)
    assert inputs["prompt_token_ids"] == fitting[0]
    assert inputs.get("truncated_tokens", 0) == len(candidates[0]) - len(fitting[0])


@given(query=st.integers(1, 80), size=st.integers(0, 80), max_length=st.integers(6, 30), side=sides)
def test_pairs_equal_the_tokenizers(any_pre, query, size, max_length, side):
    query, documents = PROSE[:query], [PROSE[100 : 100 + size], "b"]
    tokenizer = any_pre.tokenizer
    expected = truncated_by_transformers(
        tokenizer, side, [query] * 2, documents, max_length=max_length
    )
    pairs = any_pre.preprocess_pairs(query, documents, max_length=max_length, truncate=side)
    assert [pair["prompt_token_ids"] for pair in pairs] == expected.input_ids
    types = expected.get("token_type_ids", [None] * 2)
    assert [pair.get("token_type_ids") for pair in pairs] == types
    whole = tokenizer([query], documents[:1]).input_ids[0]
    assert pairs[0].get("truncated_tokens", 0) == len(whole) - len(expected.input_ids[0])


def test_a_wrong_pair_is_named(bert):
    with pytest.raises(ContextLengthError, match=r"documents\[1\] has 604 tokens"):
        bert.preprocess_pairs("q", ["a", "a " * 600])
    with pytest.raises(InputError, match=r"documents\[1\] must be a string"):
        bert.preprocess_pairs("q", ["a", None])
    with pytest.raises(InputError, match="documents must be a list"):
        bert.preprocess_pairs("q", "one document")
