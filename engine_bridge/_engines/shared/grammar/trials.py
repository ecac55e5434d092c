"""A queue of grammars that wait for one child process, with a cache of its verdicts."""

import asyncio
import atexit
import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import threading
from concurrent.futures import Future, InvalidStateError

from promptwire.engine_bridge._engines.shared.grammar.lark import lark_grammar
from promptwire.engine_bridge._engines.shared.grammar.process import CompilerProcess, Verdict
from promptwire.inputs import EngineError, StructuredOutputs

_CACHED_VERDICTS = 4096
_IDLE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class _Trial:
    spec: StructuredOutputs
    key: bytes
    verdict: Future[Verdict] = dataclasses.field(default_factory=Future)


class TrialQueue:
    """Tries grammars one at a time, each for at most `cpu_seconds`. Any event loop may use it.

    Its thread and its process start with the first grammar, and end when they have been idle.
    """

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._verdicts: collections.OrderedDict[bytes, Verdict] = collections.OrderedDict()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._close_process)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: collections.OrderedDict[int, _Trial] = collections.OrderedDict()
        self._running: _Trial | None = None
        self._process: CompilerProcess | None = None
        self._has_thread = False

    async def verdict(self, spec: StructuredOutputs) -> Verdict:
        """Wait for a grammar's verdict. Cancelling the call kills the process that is trying it."""
        trial = _Trial(spec, hashlib.sha256(repr(vars(spec)).encode()).digest())
        with self._changed:
            if known := self._cached(trial.key):
                return known
            if not self._has_thread:
                threading.Thread(target=self._work, name="promptwire-grammar", daemon=True).start()
                self._has_thread = True
            self._waiting[id(trial)] = trial
            self._changed.notify()
        try:
            return await asyncio.wrap_future(trial.verdict)
        finally:
            self._withdraw(trial)

    def _withdraw(self, trial: _Trial) -> None:
        with self._changed:
            self._waiting.pop(id(trial), None)
            if self._running is trial:
                self._running = None
                if self._process is not None:
                    self._process.kill()

    def _cached(self, key: bytes) -> Verdict | None:
        with self._changed:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def _work(self) -> None:
        # Taking the newest and the oldest in turn lets a request pass a burst that came before it.
        for newest in itertools.cycle((False, True)):
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                    self._close_process()
                    self._has_thread = False
                    return
                _, trial = self._waiting.popitem(last=newest)
                self._running = trial
            with contextlib.suppress(InvalidStateError):  # The caller has cancelled it.
                self._answer(trial)

    def _answer(self, trial: _Trial) -> None:
        try:
            verdict = self._cached(trial.key) or self._compile(trial)
        except Exception as error:
            self._finish(trial)
            if isinstance(error, OSError):
                error = EngineError(f"cannot start the process that checks grammars: {error}")
            trial.verdict.set_exception(error)
        else:
            self._finish(trial)
            trial.verdict.set_result(verdict)

    def _compile(self, trial: _Trial) -> Verdict:
        if self._process is None or not self._process.alive:
            self._close_process()
            self._process = CompilerProcess(self._cpu_seconds)
        with self._changed:
            if self._running is not trial:  # Withdrawn before there was a process to kill.
                self._process.kill()
        verdict = self._process.compile(lark_grammar(trial.spec))
        with self._changed:
            self._verdicts[trial.key] = verdict
            if len(self._verdicts) > _CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    def _finish(self, trial: _Trial) -> None:
        with self._changed:
            withdrawn, self._running = self._running is not trial, None
        if withdrawn:  # A killed process can look alive for a moment.
            self._close_process()

    def _close_process(self) -> None:
        with self._changed:
            process, self._process = self._process, None
        if process is not None:
            process.close()
