"""Scoring with a cross encoder, which gives one logit for each query and document pair."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from promptwire.engine_bridge._engines.transformers.model.network import Network
from promptwire.inputs import TokenInputs, UnsupportedError

_BATCH_TOKENS = 4096


def scoring_batches(network: Network, pairs: Sequence[TokenInputs]) -> Iterator[list[int]]:
    """Group the indices of the pairs into batches of similar length."""
    # A decoder finds a pair's last token by the padding id, and cannot batch without one.
    limit = 0 if _padding_id(network) is None else _BATCH_TOKENS
    group: list[int] = []
    for index in sorted(range(len(pairs)), key=lambda i: len(pairs[i]["prompt_token_ids"])):
        if group and (len(group) + 1) * len(pairs[index]["prompt_token_ids"]) > limit:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def score_batch(network: Network, pairs: Sequence[TokenInputs]) -> list[float]:
    labels = network.model.config.num_labels
    if labels != 1:
        raise UnsupportedError(f"score needs a model with one label, but this one has {labels}")
    ids = [network.tensor(pair["prompt_token_ids"]) for pair in pairs]
    arguments = {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=_padding_id(network) or 0),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }
    if any("token_type_ids" in pair for pair in pairs):
        types = [
            network.tensor(pair.get("token_type_ids") or [0] * len(pair["prompt_token_ids"]))
            for pair in pairs
        ]
        arguments["token_type_ids"] = pad_sequence(types, batch_first=True)
    scores: list[float] = network.model(**arguments, return_dict=True).logits[:, 0].tolist()
    return scores


def _padding_id(network: Network) -> int | None:
    return getattr(network.model.config.get_text_config(), "pad_token_id", None)
