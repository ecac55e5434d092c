import torch
from vllm.config import ModelConfig

class _LayerReloadingInfo:
    load_numel: int
    loaded_weights: list[object]

def get_layerwise_info(layer: torch.nn.Module) -> _LayerReloadingInfo: ...
def finalize_layerwise_processing(model: torch.nn.Module, model_config: ModelConfig) -> None: ...
