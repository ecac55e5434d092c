"""Converts our sampling parameters to vLLM's."""

from collections.abc import Collection

from vllm import envs
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from promptwire.engine_bridge._engines.shared import MAX_TEMPERATURE, check_limit, check_tables
from promptwire.engine_bridge._engines.shared.grammar import lark_grammar
from promptwire.engine_bridge._engines.vllm.internals import ParamsWithoutEos, set_bad_word_ids
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import StructuredOutputs


def sampling_params(
    request: EngineRequest, vocab_size: int, structured: StructuredOutputsParams | None
) -> SamplingParams:
    """vLLM's parameters for a request. They ask only for ids, since the bridge detokenizes."""
    params, spellings = request.params, len(request.bad_words_ids)
    check_limit("temperature", params.temperature, MAX_TEMPERATURE)
    check_limit("the number of spellings of bad_words", spellings, envs.VLLM_MAX_NUM_BAD_WORDS)
    check_tables(request, len(params.logit_bias), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)
    # A pinned session's stream has no last output.
    needs_deltas = request.streaming or request.pin
    # A grammar ends with the tokenizer's end token, so vLLM must stop there.
    kind = ParamsWithoutEos if structured is None else SamplingParams
    converted = kind(
        max_tokens=request.max_tokens,
        min_tokens=min(params.min_tokens, request.max_tokens),
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k if params.top_k < vocab_size else 0,
        min_p=params.min_p,
        seed=params.seed,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        stop_token_ids=list(params.stop_token_ids),
        logit_bias=dict(params.logit_bias) or None,
        allowed_token_ids=list(params.allowed_token_ids or ()) or None,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        structured_outputs=structured,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if needs_deltas else RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )
    set_bad_word_ids(converted, request.bad_words_ids)
    return converted


def structured_params(
    spec: StructuredOutputs, config: StructuredOutputsConfig, added_tokens: Collection[str]
) -> StructuredOutputsParams:
    """vLLM's form of a constraint that `check_grammar` has passed."""
    has_own_layout = config.disable_any_whitespace or config.disable_additional_properties
    if spec.json is not None and config.backend == "guidance" and not has_own_layout:
        # vLLM's own grammar for a schema allows any number of blanks.
        return StructuredOutputsParams(grammar=lark_grammar(spec, added_tokens))
    choice = None if spec.choice is None else list(spec.choice)
    return StructuredOutputsParams(json=spec.json, regex=spec.regex, choice=choice)
