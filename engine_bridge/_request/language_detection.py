"""Whisper's language, which transformers too finds with one decoder step before it transcribes."""

from typing import TYPE_CHECKING, Any

from promptwire.engine_bridge._request.plan import Plan
from promptwire.inputs import EngineError, SamplingParams

if TYPE_CHECKING:
    from promptwire.engine_bridge._request.runner import Runtime

# The same bias on every language leaves their order, and puts them above all other ids.
_BIAS = 100.0


async def with_language(runtime: "Runtime", plan: Plan) -> Plan:
    """The plan, with the language and task tags if its decoder prompt stops before them."""
    inputs, pipeline = plan.inputs, runtime.pipeline
    if "decoder" not in inputs or not plan.requests or not pipeline.may_take_media:
        return plan
    ids = inputs["decoder"]["prompt_token_ids"]
    tags = pipeline.media.language_tags(ids)
    if not tags:
        return plan

    def starting_from(start: list[int]) -> Any:
        return {**inputs, "decoder": {**inputs["decoder"], "prompt_token_ids": start}}

    params = SamplingParams(temperature=0, max_tokens=1, logit_bias=dict.fromkeys(tags, _BIAS))
    trial = runtime.planner.plan(plan.prepared, starting_from(ids[-1:]), params)
    async with runtime.stream(trial) as stream:
        heard = [token async for delta in stream for token in delta.token_ids]
    found = next((tags[token] for token in heard if token in tags), None)
    if found is None:
        raise EngineError("the engine named no language; give one in the decoder prompt")
    return runtime.planner.plan(plan.prepared, starting_from(ids + found), plan.params)
