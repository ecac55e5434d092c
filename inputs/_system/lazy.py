"""Names for the types of torch, NumPy and pillow that do not import them.

A type checker sees the real classes. At run time each name is a forward reference, which
imports its library only when `typing.get_type_hints` resolves it.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any, ForwardRef, TypeAlias, TypeGuard

if TYPE_CHECKING:
    import numpy
    import PIL.Image
    import torch

    Tensor: TypeAlias = torch.Tensor
    Array: TypeAlias = numpy.ndarray[Any, Any]
    Integer: TypeAlias = numpy.integer
    Scalar: TypeAlias = numpy.generic
    Image: TypeAlias = PIL.Image.Image
else:

    class _LazyModule:
        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, attribute: str) -> object:
            # Tools such as doctest probe every global for dunder attributes.
            if attribute.startswith("_"):
                raise AttributeError(attribute)
            return getattr(importlib.import_module(self._name), attribute)

    _torch = _LazyModule("torch")
    _numpy = _LazyModule("numpy")
    _pillow = _LazyModule("PIL.Image")

    Tensor = ForwardRef("_torch.Tensor", module=__name__)
    Array = ForwardRef("_numpy.ndarray", module=__name__)
    Integer = ForwardRef("_numpy.integer", module=__name__)
    Image = ForwardRef("_pillow.Image", module=__name__)


def _is_instance(value: object, module: str, name: str) -> bool:
    # No value can be of a class whose library was never imported.
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return _is_instance(value, "torch", "Tensor")


def is_array(value: object) -> TypeGuard[Array]:
    return _is_instance(value, "numpy", "ndarray")


def is_numpy_scalar(value: object) -> "TypeGuard[Scalar]":
    return _is_instance(value, "numpy", "generic")


def is_image(value: object) -> TypeGuard[Image]:
    return _is_instance(value, "PIL.Image", "Image")
