import torch

from promptwire.inputs import (
    EMBEDDING_ID,
    decoder_side,
    embeds_inputs,
    ids_of,
    prompt_side,
    token_inputs,
)


def test_the_sides_of_a_pair_are_its_encoder_and_its_decoder():
    pair = {"encoder": token_inputs([1, 2]), "decoder": token_inputs([3])}
    assert (ids_of(prompt_side(pair)), ids_of(decoder_side(pair))) == ([1, 2], [3])


def test_decoder_only_inputs_are_both_sides():
    inputs = token_inputs([1])
    assert prompt_side(inputs) is decoder_side(inputs) is inputs


def test_a_row_of_embeddings_has_the_embedding_id():
    inputs = embeds_inputs(torch.ones(2, 4))
    assert ids_of(inputs) == [EMBEDDING_ID, EMBEDDING_ID] == [-1, -1]
    assert ids_of(inputs | {"prompt_token_ids": [-1, 7]}) == [-1, 7]
