"""A fresh interpreter that imports the library and checks one text prompt."""

import os
import subprocess
from collections.abc import Iterator

from benchmarks.contenders import US, VLLM
from benchmarks.rows import Row, speedup
from benchmarks.worker import ENVIRONMENT, PYTHON

_WORK = {
    US: "import promptwire; promptwire.validate_prompt({'prompt': 'Hello'})",
    VLLM: "from vllm.renderers.inputs.preprocess import parse_dec_only_prompt as check; "
    "check({'prompt': 'Hello'})",
}
# getrusage would count the memory of the parent before the exec.
_SCRIPT = """
import time
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak) * 1024 / 1e6)
"""


def run(repeats: int, seed: int) -> Iterator[Row]:
    seconds: dict[str, list[float]] = {name: [] for name in _WORK}
    megabytes = {}
    for repeat in range(-1, min(repeats, 3)):
        for name, work in _WORK.items():
            output = subprocess.run(
                [PYTHON, "-c", _SCRIPT.format(work=work)],
                # The warm-up writes our bytecode, as pip wrote the peer's.
                env=os.environ | ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": ""},
                capture_output=True,
                text=True,
                check=True,
            )
            taken, megabytes[name] = map(float, output.stdout.splitlines()[-1].split())
            if repeat >= 0:
                seconds[name].append(taken)
    yield speedup("import", "Import, and validate a text prompt", seconds, 40)
    name = "Memory of that process"
    yield Row("import", name, megabytes[US], "MB", at_most=30, figures=megabytes, figure_unit="MB")
