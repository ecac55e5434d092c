"""Changing the model's weights in place, and moving them off the device and back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.shared.checkpoint import match_weights
from promptwire.engine_bridge._engines.transformers.model.internals import Model
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import UnsupportedError


def prepare_update(model: Model, weights: Weights) -> Callable[[], None]:
    """Check the weights, and return a function that copies them into the model. This blocks."""
    has_adapters = any(type(part).__module__.startswith("peft.") for part in model.modules())
    if _come_from(model, weights, has_adapters):
        return lambda: None
    if has_adapters:
        raise UnsupportedError(
            "the loaded model has adapters, which would be added to other weights; "
            "change it yourself, and pass the model itself to update_weights"
        )
    return partial(_copy, match_weights(weights, model), model)


def why_weights_are_fixed(model: Model) -> str | None:
    """The reason that the model's tensors cannot be overwritten, if there is one."""
    if getattr(model, "is_quantized", False):
        return "this model is quantized"
    if any(weight.is_meta for weight in model.parameters()):
        return "a part of this model is offloaded"
    return None


def _come_from(model: Model, weights: Weights, has_adapters: bool) -> bool:
    """Whether the source is this very model."""
    if not weights.is_whole or weights.folder is not None:
        return False
    own = {_address(tensor) for tensor in model.state_dict().values()}
    shared = (_address(tensor) in own for _, tensor in weights.items() if tensor.numel())
    # A weight with an adapter is read as a new, merged tensor.
    return any(shared) if has_adapters else all(shared)


def _address(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def _copy(weights: Weights, model: Model) -> None:
    targets = model.state_dict()
    for name in weights.shapes:
        targets[name].copy_(weights.read(name))


class ParkedWeights:
    """Keeps a model's tensors in the CPU's memory for a while, and remembers their devices."""

    def __init__(self) -> None:
        self._devices: dict[Tensor, torch.device] = {}

    def park(self, model: Model) -> None:
        """Move the tensors to the CPU. If that fails, they go back."""
        try:
            for tensor in (*model.parameters(), *model.buffers()):
                if not (tensor.is_cpu or tensor.is_meta):
                    self._devices[tensor] = tensor.device
                    _move(tensor, torch.device("cpu"))
        except Exception:
            self.restore()
            raise

    def restore(self) -> None:
        """Move the tensors back. After a failure it can be called again."""
        for tensor, device in self._devices.items():
            _move(tensor, device)
        self.clear()

    def clear(self) -> None:
        self._devices.clear()


def _move(tensor: Tensor, device: torch.device) -> None:
    # Through `.data`, so that tied weights stay tied. A weight must not become an inference tensor.
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.to(device)
