"""Bytes, tensors, arrays and images as the members of a tagged object. Nothing is pickled."""

import base64
import zlib
from collections.abc import Mapping
from importlib import import_module

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import describe
from promptwire.inputs._system import Array, Image, Tensor
from promptwire.inputs._values import check_int, check_list

_NAME = "value"


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def from_base64(text: object, path: str) -> bytes:
    if not isinstance(text, str):
        raise InputError(f"{path} must be base64 text, not {describe(text)}")
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise InputError(f"{path} is not base64: {error}") from None


def save_tensor(tensor: Tensor, path: str) -> str:
    from safetensors.torch import save

    try:
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return to_base64(save({_NAME: dense}))
    except Exception as error:  # torch and safetensors each have several types for a refusal.
        raise InputError(f"{path} is a tensor that safetensors cannot hold: {error}") from error


def save_array(array: Array, path: str) -> str:
    import numpy
    from safetensors import SafetensorError
    from safetensors.numpy import save

    if isinstance(array, numpy.ma.MaskedArray):
        raise InputError(f"{path} is a masked array, which safetensors cannot hold")
    try:
        # safetensors reads the buffer in order, whatever the array's strides are.
        return to_base64(save({_NAME: numpy.asarray(array, order="C")}))
    except (SafetensorError, ValueError) as error:
        raise InputError(
            f"{path} is an array of {array.dtype}, which safetensors cannot hold"
        ) from error


def load_safetensors(text: object, path: str, *, as_tensor: bool) -> "Tensor | Array":
    """The one tensor in a safetensors file, whatever its name, for torch or for NumPy."""
    data = from_base64(text, path)
    library = import_module("safetensors.torch" if as_tensor else "safetensors.numpy")
    try:
        tensors: dict[str, Tensor | Array] = library.load(data)
    except Exception as error:  # A bad header, dtype and shape each raise their own type.
        raise InputError(f"{path} cannot be read as safetensors: {error}") from None
    if len(tensors) != 1:
        raise InputError(f"{path} must hold one tensor, not {len(tensors)}")
    return tensors.popitem()[1]


def save_image(image: Image) -> dict[str, object]:
    """The members that describe an image. Pixels are raw, as no file format holds every mode."""
    members: dict[str, object] = {
        "mode": image.mode,
        "size": list(image.size),
        "pixels": to_base64(zlib.compress(image.tobytes(), 1)),
    }
    if image.palette is not None and image.mode in ("P", "PA"):
        mode = "RGBA" if image.palette.mode == "RGBA" else "RGB"
        members["palette_mode"] = mode
        members["palette"] = to_base64(bytes(image.getpalette(mode) or ()))
    return members


def image_size(members: Mapping[str, object], path: str) -> tuple[int, int]:
    size = check_list(members["size"], f"{path}.size", "two integers")
    if len(size) != 2:
        raise InputError(f"{path}.size must be [width, height]")
    width, height = (check_int(size[i], f"{path}.size[{i}]", 0, 2**31 - 1) for i in (0, 1))
    return width, height


def load_image(members: Mapping[str, object], path: str) -> Image:
    """The image that `save_image` described. The caller must check its size first."""
    import PIL.Image

    width, height = image_size(members, path)
    mode = members["mode"]
    if not isinstance(mode, str) or mode not in PIL.Image.MODES:
        raise InputError(f"{path}.mode must be a pillow mode such as 'RGB', not {describe(mode)}")
    row = (width + 7) // 8 if mode == "1" else width * len(PIL.Image.new(mode, (1, 1)).tobytes())
    inflater = zlib.decompressobj()
    try:
        compressed = from_base64(members["pixels"], f"{path}.pixels")
        pixels = inflater.decompress(compressed, row * height + 1)
    except zlib.error as error:
        raise InputError(f"{path}.pixels is not zlib data: {error}") from None
    if len(pixels) != row * height or not inflater.eof or inflater.unused_data:
        raise InputError(f"{path}.pixels does not hold {width}x{height} pixels of mode {mode}")
    image = PIL.Image.frombytes(mode, (width, height), pixels)
    if "palette" in members:
        palette = from_base64(members["palette"], f"{path}.palette")
        palette_mode = str(members.get("palette_mode", "RGB"))
        if mode not in ("P", "PA") or palette_mode not in ("RGB", "RGBA"):
            raise InputError(f"{path}.palette must be RGB or RGBA, on an image of mode P or PA")
        if len(palette) % len(palette_mode) or len(palette) > 256 * len(palette_mode):
            raise InputError(f"{path}.palette must hold up to 256 {palette_mode} colours")
        image.putpalette(palette, palette_mode)
    return image
