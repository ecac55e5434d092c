"""Converts our sampling parameters to vLLM's."""

from vllm import envs
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from promptwire.engine_bridge._engines.shared import MAX_TEMPERATURE, check_limit, check_tables
from promptwire.engine_bridge._engines.vllm.internals import ParamsWithoutEos, set_bad_word_ids
from promptwire.engine_bridge._protocol import EngineRequest


def sampling_params(request: EngineRequest, vocab_size: int) -> SamplingParams:
    """vLLM's parameters for a request. They ask only for ids, since the bridge detokenizes."""
    params, spellings = request.params, len(request.bad_words_ids)
    check_limit("temperature", params.temperature, MAX_TEMPERATURE)
    check_limit("the number of spellings of bad_words", spellings, envs.VLLM_MAX_NUM_BAD_WORDS)
    check_tables(request, len(params.logit_bias), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)
    structured = None
    if (given := params.structured_outputs) is not None:
        choice = None if given.choice is None else list(given.choice)
        structured = StructuredOutputsParams(json=given.json, regex=given.regex, choice=choice)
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
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
        structured_outputs=structured,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )
    set_bad_word_ids(converted, request.bad_words_ids)
    return converted
