from dataclasses import dataclass

import torch

class ModelConfig:
    dtype: torch.dtype
    enable_prompt_embeds: bool
    is_encoder_decoder: bool
    max_logprobs: int
    max_model_len: int
    runner_type: str
    def get_inputs_embeds_size(self) -> int: ...
    def get_vocab_size(self) -> int: ...

class CacheConfig:
    block_size: int
    enable_prefix_caching: bool
    kv_cache_size_tokens: int | None

class ParallelConfig:
    data_parallel_backend: str
    data_parallel_size: int
    data_parallel_size_local: int
    distributed_executor_backend: str | type | None
    nnodes: int

class SchedulerConfig:
    max_num_seqs: int

@dataclass
class StructuredOutputsConfig:
    backend: str = ...

class VllmConfig:
    cache_config: CacheConfig
    kv_transfer_config: object | None
    lora_config: object | None
    model_config: ModelConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    speculative_config: object | None
    structured_outputs_config: StructuredOutputsConfig
