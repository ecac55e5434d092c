"""The names of the dtypes that a model can run in."""

from promptwire.inputs._errors import InputError
from promptwire.inputs._keys import suggestion

_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def check_dtype(dtype: object, path: str = "dtype") -> str:
    """The standard name of a dtype, given one of its aliases or a `torch.dtype`."""
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"unknown {path} {name[:100]!r}; {suggestion(name, _DTYPES)}")
    return _DTYPES[name]
