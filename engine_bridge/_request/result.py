"""A finished stream's deltas as a `Result`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeVar

from promptwire.engine_bridge._request.plan import Plan
from promptwire.engine_bridge._results import Delta, Output, Result
from promptwire.inputs import ids_of, prompt_side

_T = TypeVar("_T")


def build_result(plan: Plan, deltas: Sequence[Delta]) -> Result:
    """Join the deltas, parse a chat's reply, and run a data prompt's plugin. This may block."""
    by_index: list[list[Delta]] = [[] for _ in range(plan.params.n)]
    for delta in deltas:
        by_index[delta.index].append(delta)
    inputs, plugin, first = plan.inputs, plan.prepared.plugin, by_index[0]
    result = Result(
        prompt_token_ids=list(ids_of(prompt_side(inputs))),
        decoder_prompt_token_ids=list(ids_of(inputs["decoder"])) if "decoder" in inputs else None,
        outputs=[_with_message(plan, join_deltas(own)) for own in by_index],
        cached_tokens=_first(delta.cached_tokens for delta in first) or 0,
        truncated_tokens=prompt_side(plan.prepared.inputs).get("truncated_tokens", 0),
        prompt_logprobs=_first(delta.prompt_logprobs for delta in first),
        prompt_top_logprobs=_first(delta.prompt_top_logprobs for delta in first),
    )
    if plugin is None:
        return result
    return dataclasses.replace(result, data=plugin.post_process(result))


def join_deltas(deltas: Sequence[Delta]) -> Output:
    """The whole reply that one sequence's deltas make."""
    last = deltas[-1]
    assert last.finish_reason is not None
    logprobs = [value for delta in deltas for value in delta.logprobs or ()]
    top_logprobs = [value for delta in deltas for value in delta.top_logprobs or ()]
    versions = None
    if any(delta.policy_versions for delta in deltas):
        versions = [
            version for d in deltas for version in d.policy_versions or [None] * len(d.token_ids)
        ]
    return Output(
        policy_versions=versions,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        index=last.index,
        logprobs=None if last.logprobs is None else logprobs,
        top_logprobs=None if last.top_logprobs is None else top_logprobs,
    )


def _with_message(plan: Plan, output: Output) -> Output:
    if plan.parser is None:
        return output
    parsed = plan.parser.parse(output.token_ids, output.text)
    return dataclasses.replace(output, message=dict(parsed.message), parse_errors=parsed.errors)


def _first(values: Iterable[_T | None]) -> _T | None:
    return next((value for value in values if value is not None), None)
