"""This process's resident memory, in megabytes. It needs Linux and glibc, as vLLM here does."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path


def resident() -> float:
    """What is in use, once garbage is collected and free pages are given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_growth(run: Callable[[], object]) -> float:
    """How far memory rose during a call."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    run()
    return _status("VmHWM") - before


def _status(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6
