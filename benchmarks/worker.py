"""A process that runs measurements on request, so that no contender shares one with another."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
# Every contender runs here, on the same versions of transformers, tokenizers and torch.
PYTHON = str(ROOT / ".venv-vllm" / "bin" / "python")
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src"), str(ROOT / ".engines" / "peers")]),
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_USE_FASTOKENS": "0",
}


class BenchmarkError(Exception):
    """A measurement failed, or two contenders gave different ids."""


class Worker:
    def __init__(self, **environment: str) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [PYTHON, "-m", "benchmarks.worker"],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def call(self, function: str, *arguments: object) -> Any:
        """The result of `module.function` in the worker. Arguments and result travel as JSON."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps([function, arguments]), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise BenchmarkError(f"{function}{arguments} failed:\n{self._log.read()[-4000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


def _serve() -> None:
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        module, function = name.split(".")
        result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
