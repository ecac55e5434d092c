"""Runs the lines of a file on a worker, and writes their records in input order."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from promptwire.batch._journal import Journal, open_journal
from promptwire.batch._records import BatchSummary, Record, Tally
from promptwire.batch._source import FilePath, Line, Source, open_source
from promptwire.inputs import EngineError, InputError, SamplingParams
from promptwire.inputs._json import encode_params
from promptwire.inputs._system.concurrency import cancel_all
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side, budget_for

if TYPE_CHECKING:
    from tqdm import tqdm

DEFAULT_CONCURRENCY = 128

# Finished records wait behind a slow one, up to this many for each that may run.
_BACKLOG = 16
_MAX_RUNNING_CHARS = 256 * 2**20
_SYNC_SECONDS = 5.0


@dataclass(frozen=True)
class Job:
    """What holds for every line of a run."""

    params: SamplingParams
    max_length: int | None = None
    truncate: Side | None = None
    skip_lines: Collection[int] = ()
    leaves_room: bool = False
    """`max_length` is the whole context, so the bridge cuts further, to make room for the reply."""

    def __post_init__(self) -> None:
        if not isinstance(self.params, SamplingParams):
            raise InputError(
                f"the parameters must be a SamplingParams, not {describe(self.params)}"
            )
        # A call checks these two only once it has an engine, which can take minutes to start.
        budget_for(1, self.max_length, self.truncate)

    @property
    def prompt_limit(self) -> int | None:
        """The `max_length` of each call."""
        return None if self.leaves_room else self.max_length

    def settings(self) -> dict[str, Any]:
        return {
            "sampling_params": encode_params(self.params, "sampling_params"),
            "max_length": self.max_length,
            "truncate": self.truncate,
        }


class Worker(Protocol):
    """One engine, or a pool of them."""

    @property
    def capacity(self) -> int:
        """How many lines it runs at once."""
        ...

    async def start(self, job: Job) -> Mapping[str, Any]:
        """Start, refuse a job that no line could run with, and give what decides a reply."""
        ...

    async def answer(self, line: Line, job: Job) -> Record:
        """A reply, or the error of a bad line. What is not the line's fault is raised."""
        ...


async def run(
    worker: Worker,
    job: Job,
    input_path: FilePath,
    output_path: FilePath,
    *,
    overwrite: bool,
    progress: bool | str,
) -> BatchSummary:
    """Run a file, or the rest of it. As a string, `progress` is the bar's label."""
    with ExitStack() as stack:
        source = await read_source(stack, input_path)
        journal = stack.enter_context(open_journal(output_path, input_path, overwrite=overwrite))
        # An engine can take minutes to start, so what is known without it is compared first.
        journal.agree({"input": source.digest, **job.settings()})
        tally, lines = Tally(), source.lines()
        await asyncio.to_thread(_replay, journal, lines, tally)
        journal.agree(await worker.start(job))
        await asyncio.to_thread(journal.begin)
        bar = stack.enter_context(progress_bar(source.count, tally.rows, progress))
        synced = time.monotonic()
        async with aclosing(in_order(worker, job, lines)) as records:
            async for record in records:
                journal.append(record)
                tally.add(record)
                if tally.failed:
                    bar.set_postfix(failed=tally.failed, refresh=False)
                bar.update()
                if time.monotonic() - synced > _SYNC_SECONDS:
                    await asyncio.to_thread(journal.sync)
                    synced = time.monotonic()
        await asyncio.to_thread(journal.sync)
        return tally.summary()


async def read_source(stack: ExitStack, path: FilePath) -> Source:
    return await asyncio.to_thread(lambda: stack.enter_context(open_source(path)))


def _replay(journal: Journal, lines: Iterator[Line], tally: Tally) -> None:
    for record in journal.replay(lines):
        tally.add(record)
    tally.resumed = tally.rows


def progress_bar(total: int, done: int, progress: bool | str) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return tqdm(
        total=total,
        initial=done,
        desc=progress if isinstance(progress, str) else None,
        unit="row",
        disable=not progress,
        smoothing=0,
        # A log file keeps every redraw.
        mininterval=0.1 if sys.stderr.isatty() else 30,
        maxinterval=60,
    )


async def in_order(worker: Worker, job: Job, lines: Iterator[Line]) -> AsyncGenerator[Record, None]:
    """Each line's record. Memory is bounded by the worker's capacity, not by the file."""
    waiting: deque[asyncio.Task[Record]] = deque()
    changed = asyncio.Event()
    running = running_chars = 0
    broken = False

    async def answer(line: Line, size: int) -> Record:
        nonlocal running, running_chars, broken
        try:
            return await worker.answer(line, job)
        except Exception as error:
            broken = True
            if not isinstance(error, EngineError):
                error.add_note(f"The run stopped at line {line.number}, and can be resumed.")
                raise
            raise EngineError(
                f"the engine failed at line {line.number}: {error}; the rows before it are kept, "
                "and the same command resumes"
            ) from error
        finally:
            running -= 1
            running_chars -= size
            changed.set()

    def has_room() -> bool:
        return (
            running < worker.capacity
            and running_chars < _MAX_RUNNING_CHARS
            and len(waiting) < _BACKLOG * worker.capacity
        )

    try:
        while True:
            while not broken and has_room() and (line := next(lines, None)):
                size = len(line.text or "")
                running += 1
                running_chars += size
                waiting.append(asyncio.create_task(answer(line, size)))
            if not waiting:
                return
            if not waiting[0].done():
                changed.clear()
                await changed.wait()
            while waiting and waiting[0].done():
                yield waiting.popleft().result()
    finally:
        await cancel_all(waiting)
