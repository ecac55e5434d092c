from collections.abc import Sequence

import torch
from vllm.logprobs import Logprob

class CompletionOutput:
    token_ids: Sequence[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None

class RequestOutput:
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int | None

class PoolingOutput:
    data: torch.Tensor

class PoolingRequestOutput:
    outputs: PoolingOutput
