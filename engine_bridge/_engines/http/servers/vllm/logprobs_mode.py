"""Finds the `--logprobs-mode` of a vLLM server, which it does not report, by two trial requests."""

import math
from typing import Literal, TypeAlias

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.vllm.replies import first_choice, logprob_rows
from promptwire.engine_bridge._engines.http.servers.vllm.requests import COMPLETIONS

ServerMode: TypeAlias = Literal[
    "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]

_POSITIONS = 4
_MAX_TOP = 20
_ROUNDING = 0.01


async def find_mode(
    client: Client, trial: Json, model: LocalModel, max_logprobs: int | None
) -> ServerMode:
    """`trial` is a request for one token."""

    async def rows_of(fields: Json) -> list[dict[int, float]]:
        greedy = {"temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        choice = first_choice(await client.call(COMPLETIONS, trial | greedy | fields))
        rows = logprob_rows(read.required(choice, "logprobs", dict), model.vocab_size)
        if not rows or not all(rows):
            raise MalformedReplyError("it has no logprobs")
        return rows

    top = _MAX_TOP if max_logprobs is None else min(max_logprobs, _MAX_TOP)
    free = await rows_of({"max_tokens": _POSITIONS, "logprobs": top})
    favourite = max(free[0], key=free[0].__getitem__)
    other = next(token for token in model.sample_text_ids if token != favourite)
    forced = max((await rows_of({"logit_bias": {other: 100}, "logprobs": 0}))[0].values())
    if all(could_be_logprobs(row, model.vocab_size) for row in free):
        # Without the bias, an id that is not the favourite has at most half of the probability.
        return "processed_logprobs" if forced > -_ROUNDING else "raw_logprobs"
    return "processed_logits" if forced > free[0][favourite] + 1 else "raw_logits"


def could_be_logprobs(top: dict[int, float], vocab_size: int) -> bool:
    """Whether the largest values of a position fit probabilities that sum to 1.

    A sign proves nothing: all of GPT-2's logits are usually negative.
    """
    if max(top.values()) > _ROUNDING:
        return False
    listed = sum(map(math.exp, top.values()))
    most_of_the_rest = (vocab_size - len(top)) * math.exp(min(top.values()))
    return 1 - _ROUNDING - most_of_the_rest <= listed <= 1 + _ROUNDING
