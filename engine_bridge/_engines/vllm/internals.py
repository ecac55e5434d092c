"""Every use of a private or undocumented attribute of vLLM, in our own process.

A missing name stops the engine from starting, at import or in `check_internals`. The tests in
official_vllm_contract.py check that the names still mean what we assume.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence

from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids
from vllm.outputs import RequestOutput
from vllm.platforms import current_platform
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from promptwire.inputs import EngineError, UnsupportedError

# Setting or overriding a name that vLLM no longer reads would raise nothing.
_PARAMS_NAMES = ("_bad_words_token_ids", "update_from_generation_config", "verify")
_LLM_NAMES = (
    "output_handler",
    "output_processor.external_req_ids",
    "output_processor.propagate_error",
    "output_processor.request_states",
    "renderer.mm_processor",
)


def check_internals(llm: AsyncLLM) -> None:
    try:
        operator.attrgetter(*_PARAMS_NAMES)(SamplingParams)
        operator.attrgetter(*_LLM_NAMES)(llm)
    except AttributeError as error:
        raise EngineError(
            f'this version of vLLM is not supported ({error}); run pip install ".[vllm]"'
        ) from error


class ParamsWithoutEos(SamplingParams):
    """Sampling parameters to which vLLM does not add the model's end tokens.

    It would otherwise mask them for `min_tokens`, even with `ignore_eos`.
    """

    def update_from_generation_config(self, *args: object, **kwargs: object) -> None:
        pass


def set_bad_word_ids(params: SamplingParams, words: Iterable[Sequence[int]]) -> None:
    """Ban these id sequences. Given the words as text, vLLM would tokenize them its own way."""
    params._bad_words_token_ids = [list(ids) for ids in words] or None


def verify(llm: AsyncLLM, params: SamplingParams) -> None:
    """Run vLLM's check early, so that its slow first imports need not block the event loop."""
    config, tokenizer = llm.vllm_config, llm.renderer.tokenizer
    params.verify(
        config.model_config, config.speculative_config, config.structured_outputs_config, tokenizer
    )


def pooling_params(token_type_ids: list[int]) -> PoolingParams:
    """Parameters for a pair's raw logit. vLLM ignores `token_type_ids` in the prompt itself."""
    zeros = token_type_ids.count(0)
    if token_type_ids != [0] * zeros + [1] * (len(token_type_ids) - zeros):
        raise UnsupportedError("vLLM takes only token_type_ids that are a run of 0 and a run of 1")
    # The compressed form is an index in vLLM 0.32, and a range in 0.35.
    compressed = {"compressed_token_type_ids": compress_token_type_ids(token_type_ids)}
    extra = compressed if 1 in token_type_ids else None
    return PoolingParams(task="classify", use_activation=False, extra_kwargs=extra)


def media_limits(llm: AsyncLLM) -> Mapping[str, int]:
    """How many items of each modality a prompt may have."""
    processor = llm.renderer.mm_processor
    return processor.info.allowed_mm_limits if processor else {}


def version_starts(llm: AsyncLLM, output: RequestOutput) -> Sequence[tuple[str, int]]:
    """Each label of the weights that served a request, with the position of its first id."""
    if (spans := output.outputs[0].weight_versions) is not None:
        return [(span.version, span.start) for span in spans]
    # Only the last output has the spans, but a stream's reader cannot wait for that.
    processor = llm.output_processor
    internal_ids = processor.external_req_ids.get(output.request_id)
    return processor.request_states[internal_ids[0]].weight_version_starts if internal_ids else ()


def runner_takes_only_ids() -> bool:
    """Whether vLLM will use its runner for CPUs without Triton, which 0.32 does not have."""
    is_used = getattr(type(current_platform), "uses_standalone_cpu_model_runner", None)
    return is_used is not None and bool(is_used())


def fail_open_requests(llm: AsyncLLM) -> None:
    # Left running, the output handler would log the shutdown as a crash.
    if llm.output_handler is not None:
        llm.output_handler.cancel()
    llm.output_processor.propagate_error(EngineDeadError())


def shut_down(llm: AsyncLLM) -> None:
    llm.shutdown()
    # Its `__del__` shuts down again, which prints a traceback while Python is exiting.
    vars(llm)["shutdown"] = lambda timeout=None: None
