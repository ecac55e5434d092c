"""Tagged objects, which represent the values that JSON lacks, such as tuples and tensors."""

TAG = "$promptwire"

MEMBERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "tuple": (("items",), ()),
    "dict": (("items",), ()),
    "range": (("start", "stop", "step"), ()),
    "float": (("value",), ()),
    "bytes": (("base64",), ()),
    "path": (("path",), ()),
    "tensor": (("safetensors",), ()),
    "array": (("safetensors",), ()),
    "scalar": (("safetensors",), ()),
    "image": (("mode", "size", "pixels"), ("palette", "palette_mode", "info")),
    "placeholder": (("offset", "length"), ()),
    "sampling_params": (("fields",), ()),
}
"""Each tag's required and optional members."""

NON_FINITE = ("nan", "inf", "-inf")
