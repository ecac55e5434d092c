import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptwire import InputError
from support.tokenizer_families import awkward_texts

texts = awkward_texts(12)
prompts = st.one_of(
    texts,
    st.fixed_dictionaries({"prompt": texts}, optional={"cache_salt": st.sampled_from(["s", None])}),
    st.lists(st.integers(0, 1999), min_size=1, max_size=12),
)


@pytest.fixture(scope="module", params=["pre", "llama", "t5", "bart"])
def any_pre(request):
    return request.getfixturevalue(request.param)


@given(batch=st.lists(prompts, max_size=5), truncate=st.sampled_from([None, "left", "right"]))
def test_a_batch_equals_its_prompts_one_by_one(any_pre, batch, truncate):
    options = {"max_length": 12, "truncate": truncate}
    try:
        expected = [any_pre.preprocess(prompt, **options) for prompt in batch]
    except InputError:
        with pytest.raises(InputError, match=r"prompts\[\d\]"):
            any_pre.preprocess_batch(batch, **options)
    else:
        assert any_pre.preprocess_batch(iter(batch), **options) == expected


@pytest.mark.parametrize("one", ["text", b"text", {"prompt": "text"}, None, np.array(3)])
def test_one_prompt_is_not_a_batch(pre, one):
    with pytest.raises(InputError, match="list of prompts"):
        pre.preprocess_batch(one)


def test_a_large_batch_keeps_its_order_and_names_a_late_error(pre, reference_tokenizer):
    batch = [f"number {i}" for i in range(5000)]
    ids = [inputs["prompt_token_ids"] for inputs in pre.preprocess_batch(batch)]
    assert ids == reference_tokenizer(batch).input_ids
    with pytest.raises(InputError, match=r"prompts\[5000\] has no tokens"):
        pre.preprocess_batch([*batch, ""])


def test_a_placeholder_with_no_item_is_refused_in_a_batch_too(build):
    from transformers import LlavaConfig

    llava = build(LlavaConfig(image_token_index=2))
    assert llava.preprocess_batch(["a"]) == [llava.preprocess("a")]
    with pytest.raises(InputError, match=r"prompts\[1\] has 1 '</s>' placeholder"):
        llava.preprocess_batch(["a", "a </s>"])


def test_equal_prompts_share_no_list(t5):
    first, second = t5.preprocess_batch(["same " * 250] * 4)[:2]
    for side in ("encoder", "decoder"):
        assert first[side]["prompt_token_ids"] is not second[side]["prompt_token_ids"]
