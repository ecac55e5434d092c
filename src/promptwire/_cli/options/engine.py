"""The flags that choose and configure an engine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from promptwire._config import Callback, add_group
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_dtype

if TYPE_CHECKING:
    from promptwire.engine_bridge import BridgeOptions

ENGINE_FLAGS = [
    click.Option(
        ["--engine", "engines"],
        multiple=True,
        metavar="ENGINE",
        help="auto, transformers, vllm, another installed engine, or a server's URL "
        "(repeat it for several URLs).  [default: auto]",
    ),
    click.Option(
        ["--engine-option", "engine_options"],
        multiple=True,
        metavar="KEY=VALUE",
        help="One of the engine's own options. VALUE is JSON, or else text.",
    ),
    click.Option(
        ["--dtype"],
        default="auto",
        show_default=True,
        metavar="DTYPE",
        help="f32, f16 or bf16, or torch's name for one of them.",
    ),
    click.Option(["--device"], metavar="DEVICE", help="Such as cuda:1 or mps."),
    click.Option(["--cpu"], is_flag=True, help="The same as --device cpu."),
    click.Option(["--use-flash-attn"], is_flag=True, help="Use FlashAttention (CUDA only)."),
]


def engine_options(command: Callback) -> Callback:
    """Add the engine flags. The command gets `engine: BridgeOptions`."""
    return add_group(command, "engine", ENGINE_FLAGS, resolve_engine_flags)


def resolve_engine_flags(
    engines: Sequence[str],
    engine_options: Sequence[str],
    dtype: str,
    device: str | None,
    cpu: bool,
    use_flash_attn: bool,
) -> "BridgeOptions":
    if cpu and device not in (None, "cpu"):
        raise click.UsageError(f"--cpu and --device {device} name two devices; give one of them")
    device = "cpu" if cpu else device
    dtype_name = check_dtype(dtype, "--dtype")
    engine = list(engines) if len(engines) > 1 else engines[0] if engines else "auto"
    options = dict(map(_engine_option, engine_options))
    if use_flash_attn:
        # Each engine has its own name for this option, so "auto" must be decided here.
        engine = "transformers" if engine == "auto" else engine
        options = _flash_attention(engine, device) | options
    return {"engine": engine, "dtype": dtype_name, "device": device, "engine_options": options}


def _engine_option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise click.UsageError(f"--engine-option takes KEY=VALUE, not {text!r}")
    try:
        parsed = parse(value.lower() if value in ("True", "False") else value, key, allow_nan=True)
    except InputError:
        parsed = value
    return key.replace("-", "_"), parsed


def _flash_attention(engine: str | list[str], device: str | None) -> dict[str, object]:
    if not isinstance(engine, str) or {":", "@"} & set(engine):
        raise UnsupportedError("--use-flash-attn cannot be set for a server; start it that way")
    if engine not in ("transformers", "vllm"):
        raise UnsupportedError("--use-flash-attn needs --engine transformers or vllm")
    import torch

    if not (device or "cuda").startswith("cuda") or not torch.cuda.is_available():
        raise UnsupportedError("--use-flash-attn needs a CUDA GPU, and this run has none")
    if engine == "vllm":
        return {"attention_backend": "FLASH_ATTN"}
    return {"attn_implementation": "flash_attention_2"}
