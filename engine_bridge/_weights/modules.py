"""The weights of a trainer's module, without its wrappers. The module is never changed."""

import re
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from promptwire.engine_bridge._weights.weights import Weights
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import describe

if TYPE_CHECKING:
    from peft.tuners.lora import Linear, LoraLayer

# What DDP, torch.compile and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.)+|(?<=\.)(?:_orig_mod|_checkpoint_wrapped_module)\."
)


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def check_tensor(value: object, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {describe(value)}")
    if value.is_meta or hasattr(value, "full_tensor") or hasattr(value, "quant_state"):
        raise InputError(
            f"{name} is offloaded, sharded or quantized, so its values cannot be read here; "
            "pass (name, tensor) pairs with each tensor whole"
        )
    return value


def from_module(module: nn.Module) -> Weights:
    """A LoRA adapter is added to each weight as that is read, so no merged model is made."""
    has_peft = any(type(part).__module__.startswith("peft.") for part in module.modules())
    if has_peft:
        tensors, lora_layers = _without_peft(module)
    else:
        tensors, lora_layers = module.state_dict(), {}
    names = {unwrapped_name(name): name for name in tensors}

    def read(name: str) -> torch.Tensor:
        tensor = tensors[names[name]].detach()
        if (layer := lora_layers.get(names[name])) is None:
            return tensor
        with torch.no_grad():
            merged = tensor.to(torch.float32, copy=True)
            for adapter in _active_adapters(layer):
                merged += cast("Linear", layer).get_delta_weight(adapter)
        return merged.to(tensor.dtype)

    shapes = {name: tuple(check_tensor(tensors[own], name).shape) for name, own in names.items()}
    return Weights(shapes=shapes, read=read, is_whole=True)


def _without_peft(module: nn.Module) -> "tuple[dict[str, torch.Tensor], dict[str, LoraLayer]]":
    """The base model's tensors by its own names, and the LoRA layer that adds to each."""
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    tensors: dict[str, torch.Tensor] = {}
    lora_layers: dict[str, LoraLayer] = {}

    def visit(part: nn.Module, prefix: str) -> None:
        if isinstance(part, PeftModel):
            if part.active_peft_config.is_prompt_learning:
                raise UnsupportedError(
                    "a learned prompt is no weight of the model; use prompt_embeds"
                )
            visit(part.get_base_model(), prefix)
        elif isinstance(part, ModulesToSaveWrapper):
            active = [name for name in part.active_adapters if name in part.modules_to_save]
            is_on = active and not part.disable_adapters
            visit(part.modules_to_save[active[0]] if is_on else part.original_module, prefix)
        elif isinstance(part, LoraLayer) and _is_plain_lora(part):
            lora_layers[f"{prefix}weight"] = part
            visit(part.get_base_layer(), prefix)
        elif isinstance(part, BaseTunerLayer) or type(part).__module__.startswith("peft."):
            raise UnsupportedError(
                f"{prefix[:-1]} has an adapter other than plain LoRA, which cannot be merged one "
                "tensor at a time; pass the model that merge_and_unload() returns"
            )
        elif not any(type(inner).__module__.startswith("peft.") for inner in part.modules()):
            tensors.update(part.state_dict(prefix=prefix))
        else:
            tensors.update({prefix + k: v for k, v in part.state_dict().items() if "." not in k})
            for name, child in part.named_children():
                visit(child, f"{prefix}{name}.")

    visit(module, "")
    return tensors, lora_layers


def _is_plain_lora(layer: "LoraLayer") -> bool:
    has_weight = hasattr(layer.get_base_layer(), "weight") and not hasattr(layer, "parameter_name")
    return has_weight and not layer.lora_variant and not any(layer.lora_bias.values())


def _active_adapters(layer: "LoraLayer") -> list[str]:
    if layer.merged or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.r]
