"""Decodes an image to upright 8-bit RGB without metadata."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from promptwire.inputs import InputError
from promptwire.inputs._system import Array, Tensor, is_array, is_tensor
from promptwire.inputs._values import check_image_size, describe
from promptwire.preprocess._media.decode.arrays import as_array
from promptwire.preprocess._media.files import File, FileReader, is_file

# Pillow reads more formats, but it opens some of them (EPS) by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

# For each EXIF orientation, the operation that turns the image upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Each layout is (channel axis, channel counts). The first that fits a shape is used.
_ARRAY_LAYOUTS = ((2, (1, 3, 4)), (0, (1, 3, 4)), (2, (2,)))
_TENSOR_LAYOUTS = ((0, (3,)), (2, (3,)), (0, (1, 4)), (2, (1, 2, 4)))


@dataclass(frozen=True)
class ImageDecoder:
    """A decoder of images, which fills transparent areas with the `background` colour."""

    files: FileReader
    background: tuple[int, int, int]

    def decode(self, item: object, path: str) -> Image.Image:
        """The item as an RGB image. An image that needs no change is returned without a copy."""
        if is_array(item) or is_tensor(item):
            return self._to_rgb(self._from_array(item, path), path)
        if not is_file(item) and not isinstance(item, Image.Image):
            raise InputError(
                f"{path} must be a PIL image, a path, bytes, a data: URL, an array or a tensor, "
                f"not {describe(item)}"
            )
        try:
            image = item if isinstance(item, Image.Image) else self._open(item, path)
            check_image_size(image.size, path, self.files.limits)
            image.load()
            rotation = _exif_rotation(image)
            rgb = self._to_rgb(image, path)
            return rgb if rotation is None else rgb.transpose(rotation)
        except InputError:
            raise
        except UnidentifiedImageError as error:
            raise InputError(
                f"{path} is not an image in a known format ({', '.join(_FORMATS)})"
            ) from error
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise InputError(
                f"{path} has too many pixels; limits.max_image_pixels is "
                f"{self.files.limits.max_image_pixels:,}, and pillow says: {error}"
            ) from error
        except Exception as error:
            # Pillow's decoders raise a dozen kinds of error on a damaged file.
            raise InputError(f"{path} cannot be decoded as an image: {error}") from error

    def _open(self, file: File, path: str) -> Image.Image:
        content = self.files.read(file, path)
        Image.init()
        return Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])

    def _from_array(self, item: Array | Tensor, path: str) -> Image.Image:
        shape = tuple(item.shape)
        layouts = _TENSOR_LAYOUTS if is_tensor(item) else _ARRAY_LAYOUTS
        axes = [axis for axis, counts in layouts if len(shape) == 3 and shape[axis] in counts]
        if len(shape) != 2 and not axes:
            raise InputError(
                f"{path} has shape {shape}, but an image is (height, width), or has 1, 3 or 4 "
                "channels as its first or last of three axes"
            )
        height, width = shape[1:] if axes[:1] == [0] else shape[:2]
        check_image_size((width, height), path, self.files.limits)
        pixels = as_array(item, path)
        if axes:
            pixels = np.moveaxis(pixels, axes[0], 2)
            pixels = pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
        return Image.fromarray(np.ascontiguousarray(_eight_bits(pixels, path)))

    def _to_rgb(self, image: Image.Image, path: str) -> Image.Image:
        if type(image) is Image.Image and image.mode == "RGB" and not image.info:
            return image
        if image.mode.startswith(("I", "F")):
            image = _grey_to_eight_bits(image, path)
        elif image.mode == "La":
            image = image.convert("LA")
        if image.has_transparency_data:
            canvas = Image.new("RGBA", image.size, self.background)
            image = Image.alpha_composite(canvas, image.convert("RGBA"))
        rgb = image.convert("RGB")
        rgb.info = {}
        return rgb


def _exif_rotation(image: Image.Image) -> Image.Transpose | None:
    if type(image) is Image.Image and not image.info:
        return None
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        # Invalid metadata is no reason to refuse good pixels.
        return None


def _grey_to_eight_bits(image: Image.Image, path: str) -> Image.Image:
    values = np.asarray(image)
    # Mode I does not state its bit depth. Pillow reads some 16-bit files into it.
    if image.mode == "I" and values.min() >= 0 and 255 < values.max() < 2**16:
        values = values.astype(np.uint16)
    grey = Image.fromarray(_eight_bits(values, path))
    if isinstance(key := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(values != key))
    return grey


def _eight_bits(values: Array, path: str) -> Array:
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind == "u" and size == 1:
        return values
    if kind == "u" and size == 2:
        return np.asarray(values >> 8, dtype=np.uint8)
    if kind not in "biuf":
        raise InputError(f"{path} has dtype {values.dtype}, but pixels must be real numbers")
    top = 255 if kind in "iu" else 1
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= top):
        raise InputError(
            f"{path} has {values.dtype} values from {low} to {high}, but they must be in "
            f"0..{top}; pass uint8 for 0..255, and leave normalising to the processor"
        )
    scaled = values if top == 255 else np.rint(values.astype(np.float32) * 255)
    return scaled.astype(np.uint8)
