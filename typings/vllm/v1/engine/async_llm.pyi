from asyncio import Task
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.protocol import StreamingInput
from vllm.lora.request import LoRARequest
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.pooling_params import PoolingParams
from vllm.renderers import BaseRenderer
from vllm.sampling_params import SamplingParams
from vllm.v1.executor import Executor

class _RequestState:
    weight_version_starts: list[tuple[str, int]]

class _OutputProcessor:
    external_req_ids: Mapping[str, list[str]]
    request_states: Mapping[str, _RequestState]
    def propagate_error(self, e: Exception) -> None: ...

class AsyncLLM:
    model_config: ModelConfig
    output_handler: Task[None] | None
    output_processor: _OutputProcessor
    renderer: BaseRenderer
    vllm_config: VllmConfig
    def __init__(
        self,
        vllm_config: VllmConfig,
        executor_class: type[Executor],
        log_stats: bool,
        *,
        log_requests: bool = ...,
    ) -> None: ...
    @property
    def errored(self) -> bool: ...
    def generate(
        self,
        prompt: dict[str, Any] | AsyncGenerator[StreamingInput],
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = ...,
    ) -> AsyncGenerator[RequestOutput]: ...
    def encode(
        self, prompt: dict[str, Any], pooling_params: PoolingParams, request_id: str
    ) -> AsyncGenerator[PoolingRequestOutput]: ...
    async def abort(self, request_id: str) -> None: ...
    async def add_lora(self, lora_request: LoRARequest) -> bool: ...
    async def get_supported_tasks(self) -> tuple[str, ...]: ...
    async def pause_generation(self, *, mode: Literal["keep"], clear_cache: bool) -> None: ...
    async def resume_generation(self) -> None: ...
    async def collective_rpc(self, method: str, *, args: tuple[object, ...]) -> object: ...
    async def update_weight_version(self, new_version: str) -> None: ...
    async def sleep(self, level: int) -> None: ...
    async def wake_up(self, tags: list[str] | None = ...) -> bool: ...
    def shutdown(self, timeout: float | None = ...) -> None: ...
