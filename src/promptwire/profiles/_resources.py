"""Checks that this machine has the packages and the GPUs that a profile needs."""

import importlib.metadata
import math
import shlex
from collections.abc import Iterable

from packaging.requirements import Requirement

from promptwire.inputs import UnsupportedError

# The fraction of a GPU's memory that all the vLLM workers on it use together.
_GPU_MEMORY = 0.9


def check_requirements(requirements: Iterable[str], owner: str) -> None:
    if missing := [text for text in requirements if not _is_installed(Requirement(text))]:
        raise UnsupportedError(
            f"{owner} needs {', '.join(missing)}; run: pip install {shlex.join(missing)}"
        )


def check_gpu(device: object, owner: str) -> None:
    if str(device).partition(":")[0] == "cpu":
        raise UnsupportedError(f"{owner} has requires_gpu set, so it cannot run on the CPU")
    import torch

    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        raise UnsupportedError(f"{owner} has requires_gpu set, but this machine has no GPU")


def check_workers(workers: float) -> float:
    """Round to the nearest N or 1/N, so that 0.33 means one worker on three GPUs."""
    parts = max(workers, 1 / workers)
    if parts > 1024 or not math.isclose(parts, round(parts), rel_tol=0.02):
        raise ValueError("it should be a whole number, or 1 over one (such as 0.5), up to 1024")
    return float(round(parts)) if workers >= 1 else 1 / round(parts)


def vllm_gpu_options(workers: float) -> dict[str, float]:
    """vLLM's options for one worker over several GPUs, or for several workers on one."""
    if workers < 1:
        return {"tensor_parallel_size": round(1 / workers)}
    return {"gpu_memory_utilization": _GPU_MEMORY / workers}


def _is_installed(requirement: Requirement) -> bool:
    if requirement.marker is not None and not requirement.marker.evaluate():
        return True
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)
