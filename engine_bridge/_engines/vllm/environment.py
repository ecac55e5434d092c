"""Imports vLLM, with our defaults for the settings that it reads only from the environment."""

import logging
import os
import sys

from promptwire.inputs._system import needs_extra

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Forking is unsafe once this process has threads or has initialised CUDA.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def import_vllm() -> None:
    """Import vLLM with no usage statistics and its log on standard error, unless told otherwise."""
    with needs_extra("vllm", "The vLLM engine"):
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import vllm  # noqa: F401

    # The caller may have imported it first, which pointed its log at standard output.
    if logs_to_stderr():
        for handler in logging.getLogger("vllm").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
                handler.setStream(sys.stderr)


def logs_to_stderr() -> bool:
    return os.environ.get("VLLM_LOGGING_STREAM") == _DEFAULTS["VLLM_LOGGING_STREAM"]
