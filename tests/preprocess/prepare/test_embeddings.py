import numpy as np
import pytest
import torch

from promptwire import ContextLengthError, InputError

ROWS = torch.arange(3 * 32, dtype=torch.float32).reshape(3, 32)


@pytest.mark.parametrize(
    "given",
    [ROWS, ROWS[None], ROWS.double(), ROWS.bfloat16(), ROWS.numpy(), ROWS.clone().requires_grad_()],
)
def test_embeddings_become_a_detached_matrix_of_their_own(llama, given):
    inputs = llama.preprocess({"prompt_embeds": given, "prompt": "only a label"})
    rows = inputs["prompt_embeds"]
    assert set(inputs) == {"type", "prompt_embeds"}
    assert torch.equal(rows.float(), ROWS)
    assert not rows.requires_grad
    rows += 1
    assert given.sum() == given.sum().item() < rows.sum()


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")
def test_embeddings_on_another_device_come_to_the_cpu(llama):
    given = ROWS.to(torch.accelerator.current_accelerator())
    rows = llama.preprocess({"prompt_embeds": given})["prompt_embeds"]
    assert (rows.device.type, rows.tolist()) == ("cpu", ROWS.tolist())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (ROWS[0], "shape"),
        (ROWS.expand(2, 3, 32), "shape"),
        (ROWS[:, :31], "width 31, but .* width 32"),
        (ROWS[:0], "row|empty"),
        (ROWS.long(), "int64"),
        (ROWS.to_sparse(), "sparse"),
        (ROWS * np.nan, "nan|NaN"),
        (ROWS + np.inf, "inf"),
        (ROWS.double() * 1e300, "float32"),
    ],
)
def test_wrong_embeddings_are_refused(llama, given, message):
    with pytest.raises(InputError, match=f"prompt_embeds.*({message})"):
        llama.preprocess({"prompt_embeds": given})


def test_embeddings_are_cast_to_the_models_dtype_and_must_stay_finite(build, llama):
    half = build(llama.model.config, dtype="float16")
    assert half.preprocess({"prompt_embeds": ROWS})["prompt_embeds"].dtype == torch.float16
    rows = ROWS.clone()
    rows[2, 5] = -1e5
    with pytest.raises(InputError, match=r"prompt_embeds\[2, 5\] is -100000.*float16"):
        half.preprocess({"prompt_embeds": rows})


def test_embeddings_that_differ_in_one_value_stay_different(pre):
    rows = torch.ones(2, 576)
    nudged = rows.clone()
    nudged[1, 7] += 1e-6
    first, second = pre.preprocess_batch([{"prompt_embeds": rows}, {"prompt_embeds": nudged}])
    assert (first["prompt_embeds"] != second["prompt_embeds"]).nonzero().tolist() == [[1, 7]]


def test_media_cannot_go_with_embeddings(llama):
    with pytest.raises(InputError, match="cannot go with prompt_embeds"):
        llama.preprocess({"prompt_embeds": ROWS, "multi_modal_data": {"image": b"x"}})


def test_embeddings_are_truncated_by_rows(llama):
    prompt = {"prompt_embeds": ROWS}
    with pytest.raises(ContextLengthError):
        llama.preprocess(prompt, max_length=2)
    for side, expected in (("left", ROWS[1:]), ("right", ROWS[:2])):
        inputs = llama.preprocess(prompt, max_length=2, truncate=side)
        assert torch.equal(inputs["prompt_embeds"], expected)
        assert inputs["truncated_tokens"] == 1
    assert llama.token_ids(prompt) == [-1] * 3


def mixed(mask, ids=(5, 6, 7)):
    rows = torch.ones(3, 32)
    return {"prompt_embeds": rows, "prompt_token_ids": list(ids), "prompt_is_token_ids": mask}


def test_a_mixed_prompt_has_an_id_or_a_row_at_each_position(llama):
    prompt = mixed([True, False, True], ids=(5, 10**6, 7))
    inputs = llama.preprocess(prompt)
    assert inputs["prompt_token_ids"] == [5, -1, 7]
    assert inputs["prompt_embeds"].tolist() == [[0] * 32, [1] * 32, [0] * 32]
    assert prompt["prompt_embeds"].all()
    assert llama.token_ids(inputs, max_length=2, truncate="left") == [-1, 7]


def test_a_mixed_prompt_of_one_kind_is_that_kind(llama):
    assert llama.preprocess(mixed([True] * 3)) == llama.preprocess([5, 6, 7])
    assert llama.preprocess(mixed([False] * 3)).keys() == {"type", "prompt_embeds"}


def test_the_ids_of_a_mixed_prompt_must_be_in_the_vocabulary(llama):
    with pytest.raises(InputError, match=r"prompt_token_ids\[2\] is 2000"):
        llama.preprocess(mixed([True, False, True], ids=(5, 6, 2000)))
