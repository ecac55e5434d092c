"""Converts vLLM's outputs to `EngineOutput`."""

from collections.abc import Mapping

from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput

from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EngineError, decoder_side, ids_of

_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "stop", "length": "length"}


def engine_output(output: RequestOutput, request: EngineRequest, *, first: bool) -> EngineOutput:
    """Convert one delta. The `first` also carries the prompt logprobs and the cached count."""
    reply, params = output.outputs[0], request.params
    if reply.finish_reason not in (None, *_FINISH_REASONS):
        raise EngineError(
            f"vLLM ended the request with {reply.finish_reason!r}; its log is on standard error"
        )
    logprobs = top = prompt_logprobs = prompt_top = None
    if (k := params.logprobs) is not None:
        steps = reply.logprobs or []
        logprobs = [step[token].logprob for token, step in zip(reply.token_ids, steps, strict=True)]
        top = [_likeliest(step, k) for step in steps] if k else None
    if first and (k := params.prompt_logprobs) is not None:
        rows = output.prompt_logprobs or []
        pairs = zip(ids_of(decoder_side(request.inputs)), rows, strict=True)
        prompt_logprobs = [None if row is None else row[token].logprob for token, row in pairs]
        prompt_top = [None if row is None else _likeliest(row, k) for row in rows] if k else None
    return EngineOutput(
        token_ids=reply.token_ids,
        logprobs=logprobs,
        top_logprobs=top,
        finish_reason=_FINISH_REASONS.get(reply.finish_reason),
        cached_tokens=output.num_cached_tokens if first else None,
        prompt_logprobs=prompt_logprobs,
        prompt_top_logprobs=prompt_top,
    )


def _likeliest(step: Mapping[int, Logprob], count: int) -> dict[int, float]:
    """The `count` likeliest entries. vLLM also lists the chosen id, however unlikely it is."""
    ranked = sorted(step.items(), key=lambda item: -item[1].logprob)
    return {token: entry.logprob for token, entry in ranked[:count]}
