from enum import Enum
from typing import Any

from vllm.config import ModelConfig, StructuredOutputsConfig

class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2

class StructuredOutputsParams:
    def __init__(
        self,
        *,
        json: str | None = ...,
        regex: str | None = ...,
        choice: list[str] | None = ...,
        grammar: str | None = ...,
    ) -> None: ...

class SamplingParams:
    structured_outputs: StructuredOutputsParams | None
    _bad_words_token_ids: list[list[int]] | None
    def __init__(
        self,
        *,
        max_tokens: int | None = ...,
        min_tokens: int = ...,
        temperature: float = ...,
        top_p: float = ...,
        top_k: int = ...,
        min_p: float = ...,
        seed: int | None = ...,
        repetition_penalty: float = ...,
        presence_penalty: float = ...,
        frequency_penalty: float = ...,
        stop_token_ids: list[int] | None = ...,
        logit_bias: dict[int, float] | None = ...,
        allowed_token_ids: list[int] | None = ...,
        logprobs: int | None = ...,
        prompt_logprobs: int | None = ...,
        structured_outputs: StructuredOutputsParams | None = ...,
        detokenize: bool = ...,
        output_kind: RequestOutputKind = ...,
        skip_clone: bool = ...,
    ) -> None: ...
    def update_from_generation_config(
        self, generation_config: dict[str, Any], eos_token_id: int | None = ...
    ) -> None: ...
    def verify(
        self,
        model_config: ModelConfig,
        speculative_config: object | None,
        structured_outputs_config: StructuredOutputsConfig | None,
        tokenizer: object | None,
    ) -> None: ...
