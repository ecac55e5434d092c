"""vLLM's outputs, as ours."""

from collections.abc import Mapping

from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput

from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EngineError, decoder_side, ids_of

_FINISH_REASONS: dict[str | None, FinishReason | None] = {
    None: None,
    "stop": "stop",
    "length": "length",
}


def engine_output(output: RequestOutput, request: EngineRequest, *, first: bool) -> EngineOutput:
    """One delta of a request. The `first` also has what vLLM says of the prompt."""
    reply, params = output.outputs[0], request.params
    if reply.finish_reason not in _FINISH_REASONS:
        raise EngineError(
            f"vLLM ended the request with {reply.finish_reason!r}; its log is on standard error"
        )
    logprobs = top = prompt_logprobs = prompt_top = None
    if params.logprobs is not None:
        steps = reply.logprobs or []
        logprobs = [step[token].logprob for token, step in zip(reply.token_ids, steps, strict=True)]
        if params.logprobs:
            top = [_likeliest(step, params.logprobs) for step in steps]
    if first and params.prompt_logprobs is not None:
        positions = output.prompt_logprobs or []
        prompt_logprobs = [
            None if position is None else position[token].logprob
            for token, position in zip(ids_of(decoder_side(request.inputs)), positions, strict=True)
        ]
        if count := params.prompt_logprobs:
            prompt_top = [
                None if join_path is None else _likeliest(join_path, count)
                for join_path in positions
            ]
    return EngineOutput(
        token_ids=reply.token_ids,
        logprobs=logprobs,
        top_logprobs=top,
        finish_reason=_FINISH_REASONS[reply.finish_reason],
        cached_tokens=output.num_cached_tokens if first else None,
        prompt_logprobs=prompt_logprobs,
        prompt_top_logprobs=prompt_top,
    )


def _likeliest(step: Mapping[int, Logprob], count: int) -> dict[int, float]:
    """vLLM lists the chosen id too, however unlikely it is."""
    ranked = sorted(step.items(), key=lambda item: -item[1].logprob)
    return {token: entry.logprob for token, entry in ranked[:count]}
