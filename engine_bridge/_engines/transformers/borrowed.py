"""Living with a model that its owner may train or alter between requests."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from promptwire.engine_bridge._engines.transformers.network import Model

_SAMPLED_VALUES = 4


class BorrowedModel:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: object = None
        self._version = 0

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off, and afterwards give each module back its own mode."""
        training = [module for module in self._model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def version(self) -> int:
        """Rises when the weights, hooks or adapters differ from those of the last call."""
        seen = self._seen
        try:
            self._seen = self._fingerprint()
        except Exception:  # It is being altered right now, or has weights that cannot be read.
            self._seen = object()
        self._version += seen != self._seen
        return self._version

    def _fingerprint(self) -> object:
        modules = list(self._model.modules())
        weights = [p for module in modules for p in module._parameters.values() if p is not None]
        # A write through `.data` leaves no mark on the version, so a few values are compared too.
        values = [
            weight.detach().flatten()[-_SAMPLED_VALUES:].to(self._model.device, torch.float32)
            for weight in weights
            if weight.is_floating_point() and weight.is_contiguous() and not weight.is_meta
        ]
        return (
            [(id(weight), 0 if weight.is_inference() else weight._version) for weight in weights],
            torch.cat(values).cpu().numpy().tobytes() if values else b"",
            [(*module._forward_pre_hooks, *module._forward_hooks) for module in modules],
            [
                (list(module.active_adapters), module.disable_adapters, str(state.get("scaling")))
                for module in modules
                if "_disable_adapters" in (state := vars(module)) or "merged_adapters" in state
            ],
        )
