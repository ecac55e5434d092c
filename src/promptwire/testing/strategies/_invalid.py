"""A strategy for prompts with exactly one fault, each of which must raise `InputError`."""

from typing import Any

from hypothesis import strategies as st

from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._basic_prompts import id_lists
from promptwire.testing.strategies._target import Target, target_of
from promptwire.testing.strategies._text import texts

_LONGEST_DRAWN = 2**18


def invalid_prompts(*, preprocessor: InputPreprocessor | None = None) -> st.SearchStrategy[Any]:
    """Draw values that `validate_prompt` refuses.

    Args:
        preprocessor: Also draw prompts that only this model refuses, such as ids outside its
            vocabulary, embeddings of another width, and more tokens than its context holds.

    Returns:
        A strategy for values with exactly one fault.

    Raises:
        InvalidArgument: An argument is invalid.
    """
    target = target_of(preprocessor)
    faults = [*_wrong_shapes(), *_wrong_ids(target), *_wrong_embeddings()]
    if preprocessor is not None:
        faults += _wrong_for_the_model(target, preprocessor.model.max_model_len)
    return st.one_of(faults)


def _text_with(key: str, values: st.SearchStrategy[object]) -> st.SearchStrategy[object]:
    return st.fixed_dictionaries({"prompt": texts((), 20), key: values})


def _wrong_shapes() -> list[st.SearchStrategy[object]]:
    text = texts((), 20)
    misspelt = st.sampled_from(["cache_slat", "multimodal_data", "Prompt", "input_ids"])
    surrogates = st.integers(0xD800, 0xDFFF).map(chr)
    roles = st.sampled_from(["", "User", "user<|im_end|>", None])
    return [
        st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=8),
        st.builds(dict) | st.builds(list),
        st.fixed_dictionaries({"prompt": st.none() | st.integers() | st.binary(max_size=8)}),
        misspelt.flatmap(lambda key: _text_with(key, text)),
        _text_with("cache_salt", st.just("") | st.integers() | st.binary(max_size=4)),
        _text_with("decoder_prompt", text),
        _text_with("multi_modal_uuids", st.builds(lambda: {"image": ["no such item"]})),
        _text_with("multi_modal_data", st.builds(lambda: {"smell": b""})),
        st.tuples(text, surrogates, text).map("".join),
        st.builds(lambda role: {"messages": [{"role": role, "content": "a"}]}, roles),
        st.builds(lambda data: {"data": data}, text),
        st.builds(_pair_with_two_salts, text),
    ]


def _pair_with_two_salts(salt: str) -> object:
    return {
        "encoder_prompt": {"prompt": "a", "cache_salt": salt},
        "decoder_prompt": {"prompt": "a", "cache_salt": salt + "2"},
    }


def _wrong_ids(target: Target) -> list[st.SearchStrategy[object]]:
    no_id = st.integers(max_value=-1) | st.booleans() | st.floats() | st.just("1") | st.just([1])
    return [
        _ids_with(target, no_id),
        id_lists(target, 8).map(lambda ids: {"prompt_token_ids": ids, "token_type_ids": [0, *ids]}),
    ]


@st.composite
def _ids_with(draw: st.DrawFn, target: Target, wrong: st.SearchStrategy[object]) -> object:
    ids: list[object] = [*draw(id_lists(target, 8))]
    ids[draw(st.integers(0, len(ids) - 1))] = draw(wrong)
    return {"prompt_token_ids": ids} if draw(st.booleans()) else ids


def _embeds(shape: tuple[int, ...], value: float = 0.0) -> object:
    import numpy

    return {"prompt_embeds": numpy.full(shape, value)}


def _wrong_embeddings() -> list[st.SearchStrategy[object]]:
    shapes = st.sampled_from([(4,), (0, 4), (2, 2, 4), (1, 1, 2, 4)])
    # The first of these makes an array of integers.
    values = st.sampled_from([0, float("nan"), float("inf"), float("-inf")])
    return [st.builds(_embeds, shapes), st.builds(_embeds, st.just((2, 4)), values)]


def _wrong_for_the_model(target: Target, context: int) -> list[st.SearchStrategy[object]]:
    width = target.hidden_size or 1
    faults = [
        _ids_with(target, st.integers(min_value=target.vocab_size)),
        st.builds(_embeds, st.sampled_from([(1, width + 1), (1, 2 * width)])),
        st.builds(lambda: {"data": "a", "data_format": "no such format"}),
        st.builds(lambda: {"prompt": "a", "multi_modal_data": {"image": b"not an image"}}),
    ]
    if context < _LONGEST_DRAWN:
        faults.append(st.integers(1, 9).map(lambda more: [0] * (context + more)))
    if target.is_encoder_decoder:
        faults.append(st.builds(_embeds, st.just((1, width))))
    else:
        faults.append(st.fixed_dictionaries({"encoder_prompt": texts((), 20)}))
    faults += [st.just(f"{text} with no item") for _, text in target.placeholders]
    return faults
