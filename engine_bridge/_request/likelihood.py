"""The likelihood of a context's continuations, on any engine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from promptwire.engine_bridge._protocol import Capabilities, Likelihood, LikelihoodEngine
from promptwire.engine_bridge._request.call import Call
from promptwire.engine_bridge._request.capability_check import check_support
from promptwire.engine_bridge._request.plan import Plan
from promptwire.engine_bridge._request.runner import Runner
from promptwire.inputs import (
    ContextLengthError,
    EngineError,
    InputError,
    Limits,
    ProcessorInputs,
    SamplingParams,
    decoder_side,
    ids_of,
)
from promptwire.inputs._system.concurrency import all_or_none, off_loop
from promptwire.inputs._values import check_ids, check_text, check_vocabulary, describe
from promptwire.preprocess._prepare import Context, Prepared, append_reply

_PROMPT_ONLY = SamplingParams(max_tokens=0, prompt_logprobs=1)


def check_continuations(continuations: object, limits: Limits) -> list[str | list[int]]:
    if isinstance(continuations, str | bytes | Mapping) or not isinstance(continuations, Iterable):
        raise InputError(
            "continuations must be a list of texts or of lists of ids, "
            f"not {describe(continuations)}"
        )
    return [
        (check_text if isinstance(item, str) else check_ids)(item, f"continuations[{i}]", limits)
        for i, item in enumerate(continuations)
    ]


async def loglikelihood(
    runner: Runner, context: Call, continuations: Sequence[str | list[int]]
) -> list[Likelihood]:
    prepared, id_lists = await off_loop(_preprocess, runner, context, continuations)
    if not id_lists:
        return []
    if "loglikelihood" in runner.capabilities.features:
        engine = cast(LikelihoodEngine, runner.engine)
        return await runner.call_engine(engine.loglikelihood, prepared.inputs, id_lists)
    plans = await off_loop(lambda: [_plan(runner, prepared, ids) for ids in id_lists])
    # The first request puts the context into the engine's prefix cache for the others.
    first = await _score(runner, plans[0], id_lists[0])
    others = (_score(runner, *pair) for pair in zip(plans[1:], id_lists[1:], strict=True))
    return [first, *await all_or_none(others)]


def _preprocess(
    runner: Runner, context: Call, continuations: Sequence[str | list[int]]
) -> tuple[Prepared, list[list[int]]]:
    pipeline, planner = runner.pipeline, runner.planner
    planner.check_generates()
    id_lists = []
    for i, item in enumerate(continuations):
        ids = pipeline.tokenizer.encode_continuation(item) if isinstance(item, str) else item
        if not ids:
            raise InputError(f"continuations[{i}] has no tokens")
        check_vocabulary(ids, f"continuations[{i}]", pipeline.model.vocab_size)
        pipeline.check_no_placeholders(ids, f"continuations[{i}]")
        id_lists.append(ids)

    # The last id is only predicted, and prompt logprobs need room for a reply.
    capabilities = runner.capabilities
    extra = 1 if "loglikelihood" in capabilities.features else 0 if _can_force(capabilities) else -1
    limit = planner.context_limit + extra
    longest = max(map(len, id_lists), default=0)
    max_length = context.max_length
    if context.truncate and max_length is None and not pipeline.model.is_encoder_decoder:
        max_length = max(1, limit - longest)
    with pipeline.rollback_on_error():
        prepared = pipeline.prepare(
            context.prompt,
            max_length=max_length,
            truncate=context.truncate,
            with_tensors=planner.with_tensors,
        )
        check_support(runner.capabilities, prepared.inputs, SamplingParams())
        if (length := len(ids_of(decoder_side(prepared.inputs))) + longest) > limit:
            raise ContextLengthError(
                f"the context and its longest continuation have {length:,} tokens, but at most "
                f'{limit:,} can be scored; shorten them, or pass truncate="left"',
                length,
                limit,
            )
    return Prepared(prepared.inputs), id_lists


def _can_force(capabilities: Capabilities) -> bool:
    needed = {"allowed_token_ids", "logprobs"}
    return capabilities.logprobs_mode == "raw" and needed <= capabilities.parameters


def _plan(runner: Runner, context: Prepared, ids: list[int]) -> Plan:
    """A request whose `prompt_logprobs` cover the continuation.

    Engines skip their prefix cache for those, and need room for a reply. So where the engine can,
    the last id is the reply instead: it is forced, and its raw logprob does not show that.
    """
    params, inputs = _PROMPT_ONLY, context.inputs
    if _can_force(runner.capabilities):
        *ids, last = ids
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprobs=1,
            allowed_token_ids=[last],
            prompt_logprobs=1 if ids else None,
        )
    start = decoder_side(inputs)
    extended = append_reply(runner.pipeline, Context(start, start.get("cache_salt")), ids).inputs
    whole = {**inputs, "decoder": extended} if "decoder" in inputs else extended
    return runner.planner.plan(context, cast(ProcessorInputs, whole), params)


async def _score(runner: Runner, plan: Plan, ids: list[int]) -> Likelihood:
    stream = await runner.stream(plan)
    result = await runner.result(stream.plan, await stream.read_all())
    logprobs = [*(result.prompt_logprobs or ()), *(result.logprobs or ())][-len(ids) :]
    tops = [*(result.prompt_top_logprobs or ()), *(result.top_logprobs or ())][-len(ids) :]
    pairs = [
        (own, token in top)
        for token, own, top in zip(ids, logprobs, tops, strict=False)
        if own is not None and top
    ]
    if len(pairs) != len(ids):
        raise EngineError(f"the engine gave {len(pairs)} logprobs for {len(ids)} ids")
    return Likelihood(logprob=sum(own for own, _ in pairs), is_greedy=all(top for _, top in pairs))
