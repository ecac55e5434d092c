from collections.abc import Sequence

import torch
from vllm.logprobs import Logprob

class WeightVersionSpan:
    version: str
    start: int

class CompletionOutput:
    token_ids: Sequence[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    weight_versions: list[WeightVersionSpan] | None

class RequestOutput:
    request_id: str
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int | None

class PoolingOutput:
    data: torch.Tensor

class PoolingRequestOutput:
    outputs: PoolingOutput
