"""Starts the child process, gives it a grammar, and reads its answer or the cause of its end."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

from promptwire.inputs import EngineError

_MEMORY_MIB = 512
# What llguidance says when a grammar exceeds one of its own limits.
_LLGUIDANCE_LIMIT = re.compile(r"too (big|complex|expensive|large|many)|fuel", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a grammar did to the compiler. It depends on the grammar, and not on the load."""

    outcome: Literal["compiled", "invalid", "out_of_time", "too_large"]
    problem: str = ""


class CompilerProcess:
    """A child process that compiles one grammar at a time. Only `kill` is thread-safe."""

    def __init__(self, cpu_seconds: float) -> None:
        import llguidance

        self._cpu_seconds = cpu_seconds
        script, library = Path(__file__).with_name("child.py"), Path(llguidance.__file__).parents[1]
        limits = str(cpu_seconds), str(_MEMORY_MIB << 20)
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", script, library, *limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # glibc would reserve a part of the memory limit for each thread.
            env={**os.environ, "MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, grammar: str) -> Verdict:
        """Block until the grammar has compiled or has ended the process."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps(grammar).encode() + b"\n")
            requests.flush()
        if not (answer := answers.readline()):
            return self._cause_of_end(self._process.wait())
        if not (problem := json.loads(answer)):
            return Verdict("compiled")
        return Verdict("too_large" if _LLGUIDANCE_LIMIT.search(problem) else "invalid", problem)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self.kill()

    def _cause_of_end(self, status: int) -> Verdict:
        if status == -signal.SIGPROF:
            limit = f"{self._cpu_seconds:g} s of CPU time"
            return Verdict("out_of_time", f"compiling it takes more than {limit}; simplify it")
        if status == -signal.SIGABRT:
            limit = f"{_MEMORY_MIB} MiB of memory"
            return Verdict("too_large", f"compiling it takes more than {limit}; simplify it")
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            cause = "it is nested too deeply, counting each $ref, or an object has too many keys"
            return Verdict("too_large", f"{cause}; simplify it")
        raise EngineError(f"the process that checks grammars ended with status {status}; try again")
