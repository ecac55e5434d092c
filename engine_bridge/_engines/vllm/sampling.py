"""Our sampling parameters, as vLLM's."""

from typing import Any

from vllm import envs
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from promptwire.engine_bridge._engines.shared import MAX_TEMPERATURE, check_limit, check_tables
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import StructuredOutputs


class _OwnStops(SamplingParams):
    """Parameters that the model's end tokens are not added to.

    Even with `ignore_eos`, vLLM would mask them for `min_tokens`.
    """

    def update_from_generation_config(
        self, generation_config: dict[str, Any], eos_token_id: int | None = None
    ) -> None:
        pass


def sampling_params(request: EngineRequest, vocab_size: int) -> SamplingParams:
    """vLLM's parameters for a request. It gives ids alone: text is the bridge's work."""
    _check_limits(request)
    params = request.params
    form = params.structured_outputs
    # A grammar ends with the tokenizer's end token, and what came after it would break the form.
    kind = _OwnStops if form is None else SamplingParams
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
        structured_outputs=None if form is None else _structured_outputs(form),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )
    if request.bad_words_ids:
        # Given the words, vLLM would tokenize them by a rule of its own.
        converted._bad_words_token_ids = [list(ids) for ids in request.bad_words_ids]
    return converted


def _structured_outputs(form: StructuredOutputs) -> StructuredOutputsParams:
    choice = None if form.choice is None else list(form.choice)
    return StructuredOutputsParams(json=form.json, regex=form.regex, choice=choice)


def _check_limits(request: EngineRequest) -> None:
    params, spellings = request.params, len(request.bad_words_ids)
    check_limit("temperature", params.temperature, MAX_TEMPERATURE)
    check_limit("the number of spellings of bad_words", spellings, envs.VLLM_MAX_NUM_BAD_WORDS)
    check_tables(request, len(params.logit_bias), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)
