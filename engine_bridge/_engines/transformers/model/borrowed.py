"""Running a model that the caller loaded, and may train or change between requests."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from promptwire.engine_bridge._engines.transformers.model.internals import (
    Model,
    forward_hooks,
    write_count,
)

_SAMPLED_VALUES = 4


class BorrowedModel:
    """A wrapper that detects changes to the caller's model and preserves its training mode.

    `model` is `None` if the engine loaded the model itself. There is then nothing to detect or
    preserve.
    """

    def __init__(self, model: Model | None) -> None:
        self._model: Model = torch.nn.Module() if model is None else model
        self._seen: object = None
        self._version = 0

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in evaluation mode, and restore each module's mode afterwards."""
        training = [module for module in self._model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def version(self) -> int:
        """A number that rises when the weights, hooks or adapters differ from the last call."""
        seen = self._seen
        try:
            self._seen = self._fingerprint()
        except Exception as error:  # It is being changed right now, or its weights are unreadable.
            if isinstance(error, AttributeError):
                warnings.warn(f"changes to the model cannot be detected: {error}", stacklevel=1)
            self._seen = object()
        self._version += seen != self._seen
        return self._version

    def _fingerprint(self) -> object:
        modules = list(self._model.modules())
        weights = list(self._model.parameters())
        device = next((weight.device for weight in weights if not weight.is_meta), None)
        # Torch does not count writes through `.data`, so compare a few values too.
        values = [
            weight.detach().flatten()[-_SAMPLED_VALUES:].to(device, torch.float32)
            for weight in weights
            if weight.is_floating_point() and weight.is_contiguous() and not weight.is_meta
        ]
        # The layers of peft have this as a property. A transformers model has it as a method.
        tuned = [m for m in modules if type(getattr(type(m), "disable_adapters", None)) is property]
        return (
            [(id(weight), write_count(weight)) for weight in weights],
            torch.cat(values).cpu().numpy().tobytes() if values else b"",
            [list(forward_hooks(module)) for module in modules],
            [(*m.active_adapters, m.disable_adapters, str(vars(m).get("scaling"))) for m in tuned],
        )
