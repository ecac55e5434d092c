"""Turns a prompt or inputs, with its arrays and images, into a value that `==` can compare."""

import numpy as np
import PIL.Image
import torch


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [comparable(item) for item in value]
    if isinstance(value, torch.Tensor):
        raw = value.detach().contiguous().flatten().view(torch.uint8)
        return "tensor", value.dtype, value.shape, raw.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tobytes()
    if isinstance(value, PIL.Image.Image):
        return "image", value.mode, value.size, value.tobytes(), value.getpalette()
    return value
