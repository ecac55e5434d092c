"""Our method on vLLM's workers. This module runs in their processes."""

from typing import Protocol

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import (
    finalize_layerwise_processing,
    get_layerwise_info,
)


class _Worker(Protocol):
    model_config: ModelConfig

    def get_model(self) -> torch.nn.Module: ...

    def reload_weights(self, *, weights_path: str) -> None: ...


class WorkerExtension:
    """vLLM adds this to its worker's base classes, so a call needs only a name and no pickle."""

    def promptwire_reload(self: _Worker, folder: str) -> None:
        """vLLM's own reload, with two of its faults mended."""
        model = self.get_model()
        try:
            self.reload_weights(weights_path=folder)
        except Exception:
            _abandon_reload(model, self.model_config)
            raise
        # On a CPU a head multiplies by a packed copy, which 0.32 does not renew for a tied one.
        for layer in model.modules():
            if isinstance(layer, ParallelLMHead) and hasattr(layer, "cpu_linear"):
                dispatch_cpu_unquantized_gemm(layer, remove_weight=False)


def _abandon_reload(model: torch.nn.Module, config: ModelConfig) -> None:
    """Drop the tensors that a failed reload has collected, or vLLM mixes them into the next."""
    for info in map(get_layerwise_info, model.modules()):
        info.loaded_weights.clear()
        info.load_numel = 0
    finalize_layerwise_processing(model, config)


EXTENSION_NAME = f"{__name__}.{WorkerExtension.__name__}"
