from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

class ModelConfig:
    dtype: torch.dtype
    enable_prompt_embeds: bool
    enable_sleep_mode: bool
    hf_config: PreTrainedConfig
    hf_text_config: PreTrainedConfig
    is_diffusion: bool
    is_encoder_decoder: bool
    max_logprobs: int
    max_model_len: int
    requires_raw_input_tokens: bool
    runner_type: str
    def get_inputs_embeds_size(self) -> int: ...
    def get_vocab_size(self) -> int: ...

class CacheConfig:
    block_size: int
    enable_prefix_caching: bool
    kv_cache_size_tokens: int | None

class LoadConfig:
    load_format: str

class LoRAConfig:
    target_modules: list[str] | None

class ParallelConfig:
    data_parallel_backend: str
    data_parallel_size: int
    data_parallel_size_local: int
    distributed_executor_backend: str | type | None
    nnodes: int
    worker_extension_cls: str

class SchedulerConfig:
    max_num_seqs: int

@dataclass
class StructuredOutputsConfig:
    backend: str = ...
    disable_additional_properties: bool = ...
    disable_any_whitespace: bool = ...

class VllmConfig:
    cache_config: CacheConfig
    kv_transfer_config: object | None
    load_config: LoadConfig
    lora_config: LoRAConfig | None
    model_config: ModelConfig
    parallel_config: ParallelConfig
    scheduler_config: SchedulerConfig
    speculative_config: object | None
    structured_outputs_config: StructuredOutputsConfig
