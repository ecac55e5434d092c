"""Cross encoders, through vLLM's pooling."""

import uuid
from collections.abc import Sequence
from contextlib import aclosing

from vllm.pooling_params import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.vllm.prompts import token_input
from promptwire.inputs import EngineError, TokenInputs, UnsupportedError
from promptwire.inputs._system.concurrency import all_or_none


async def score_pairs(llm: AsyncLLM, pairs: Sequence[TokenInputs]) -> list[float]:
    """One raw logit a pair. If one fails, the others are aborted."""
    params = [pooling_params(pair) for pair in pairs]
    return await all_or_none(_score(llm, *job) for job in zip(pairs, params, strict=True))


def pooling_params(pair: TokenInputs) -> PoolingParams:
    """vLLM ignores `token_type_ids` in a prompt, and takes the index of the first 1 here."""
    types = pair.get("token_type_ids", [])
    second = types.count(0)
    if types != [0] * second + [1] * (len(types) - second):
        raise UnsupportedError("vLLM takes only token_type_ids that are a run of 0 and a run of 1")
    extra = {"compressed_token_type_ids": second} if second < len(types) else None
    return PoolingParams(task="classify", use_activation=False, extra_kwargs=extra)


async def _score(llm: AsyncLLM, pair: TokenInputs, params: PoolingParams) -> float:
    async with aclosing(llm.encode(token_input(pair), params, uuid.uuid4().hex)) as outputs:
        results = [output.outputs.data async for output in outputs]
    logits = results[-1]
    if logits.numel() == 0:
        raise EngineError("vLLM gave no score; its log is on standard error")
    if logits.numel() > 1:
        raise UnsupportedError(f"score needs a model with one label, not {logits.numel()}")
    return float(logits.item())
