"""The program of the child process, which compiles grammars until its input ends.

It is run as a script and imports nothing of promptwire, so that it starts quickly. Each line
of input is a grammar, and each line of output is llguidance's error or "", both as JSON strings.
A grammar that exceeds a limit ends the process with a signal.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

# A thread usually has 8 MiB, and 2 MiB where `ulimit -s` is unlimited. What fits in this stack
# therefore has room to spare in an engine's threads.
_STACK_BYTES = 1 << 20
_WALL_SECONDS = 60
_MAX_ERROR_CHARS = 2000


def main(library_folder: str, cpu_seconds: float, memory_bytes: int) -> None:
    sys.path.append(library_folder)
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")

    def compile_grammar(line: bytes) -> str:
        try:
            matcher = LLMatcher(tokenizer, json.loads(line), log_level=0)
        except ValueError as error:
            return str(error)
        matcher.compute_bitmask()  # A grammar that nothing matches fails only here.
        return matcher.get_error()

    _set_limits(memory_bytes)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            _set_timers(cpu_seconds, _WALL_SECONDS)
            problem = small_stack.submit(compile_grammar, line).result()
            _set_timers(0, 0)
            print(json.dumps(problem[:_MAX_ERROR_CHARS]), flush=True)


def _set_limits(memory_bytes: int) -> None:
    threading.stack_size(_STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # A lower limit is in force, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # The timers must end the process, even if its parent ignores or blocks their signals.
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def _set_timers(cpu_seconds: float, wall_seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, wall_seconds)


if __name__ == "__main__":
    try:
        main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
    except MemoryError:
        os.abort()  # As llguidance does when it gets no memory.
