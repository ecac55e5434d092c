"""Converts vLLM's outputs to `EngineOutput`."""

from collections.abc import Mapping

from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.shared.grammar import grammar_error
from promptwire.engine_bridge._engines.vllm.internals import version_starts
from promptwire.engine_bridge._protocol import EngineOutput, EngineRequest, FinishReason
from promptwire.inputs import EngineError, PromptwireError, decoder_side, ids_of

_FINISH_REASONS: dict[str | None, FinishReason | None] = {
    None: None,
    "stop": "stop",
    "length": "length",
}


class OutputConverter:
    """Converts the outputs of one request, in order."""

    def __init__(self, llm: AsyncLLM, request: EngineRequest, versions: Mapping[str, str]) -> None:
        self._llm = llm
        self._request = request
        self._versions = versions
        self._is_first = True
        self.position = 0
        """How many ids vLLM's request has given, in a pinned session's earlier turns too."""

    def convert(self, output: RequestOutput) -> EngineOutput:
        """The first output also carries the prompt logprobs and the cached count."""
        reply, params = output.outputs[0], self._request.params
        if reply.finish_reason not in _FINISH_REASONS:
            raise self._failure(reply.finish_reason)
        logprobs = top = prompt_logprobs = prompt_top = cached = None
        if (k := params.logprobs) is not None:
            steps = reply.logprobs or []
            pairs = zip(reply.token_ids, steps, strict=True)
            logprobs = [step[token].logprob for token, step in pairs]
            top = [_likeliest(step, k) for step in steps] if k else None
        if self._is_first:
            self._is_first, cached = False, output.num_cached_tokens
            if (k := params.prompt_logprobs) is not None:
                rows = output.prompt_logprobs or []
                scored = zip(ids_of(decoder_side(self._request.inputs)), rows, strict=True)
                prompt_logprobs = [row[token].logprob if row else None for token, row in scored]
                prompt_top = [_likeliest(row, k) if row else None for row in rows] if k else None
        start = self.position
        self.position += len(reply.token_ids)
        return EngineOutput(
            token_ids=reply.token_ids,
            logprobs=logprobs,
            top_logprobs=top,
            finish_reason=_FINISH_REASONS[reply.finish_reason],
            cached_tokens=cached,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top,
            policy_versions=self._policy_versions(output, start) if self._versions else None,
        )

    def _policy_versions(self, output: RequestOutput, start: int) -> list[str | None]:
        """By vLLM's own record, since one output may hold ids from before and after an update."""
        versions: list[str | None] = []
        for label, first in reversed(version_starts(self._llm, output)):
            count = self.position - len(versions) - max(first, start)
            versions += [self._versions.get(label)] * count
        return versions[::-1]

    def _failure(self, reason: str | None) -> PromptwireError:
        spec = self._request.params.structured_outputs
        if reason == "error" and spec is not None:
            return grammar_error(spec, "vLLM could not follow it to the reply's end; simplify it")
        return EngineError(f"vLLM ended the request with {reason!r}; its log is on standard error")


def _likeliest(step: Mapping[int, Logprob], count: int) -> dict[int, float]:
    """The `count` likeliest entries. vLLM also lists the chosen id, however unlikely it is."""
    ranked = sorted(step.items(), key=lambda item: -item[1].logprob)
    return {token: entry.logprob for token, entry in ranked[:count]}
