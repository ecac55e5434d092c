"""Runs the lines of a file on a worker, and writes their records in input order."""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, NoReturn, Protocol

from promptwire.batch._input import FilePath, InputFile, Line, open_input
from promptwire.batch._output import open_output
from promptwire.batch._records import BatchSummary, Record, add_record
from promptwire.inputs import EngineError, InputError, SamplingParams
from promptwire.inputs._json import encode_params
from promptwire.inputs._system.concurrency import cancel_all
from promptwire.inputs._values import check_name, describe
from promptwire.preprocess._prepare import Side, budget_for

if TYPE_CHECKING:
    from tqdm import tqdm

DEFAULT_CONCURRENCY = 128

# Up to this many times the worker's capacity of records may wait behind a slow line.
_BACKLOG = 16
_MAX_RUNNING_CHARS = 256 * 2**20
_SYNC_SECONDS = 5.0


@dataclass(frozen=True)
class Job:
    """The settings that apply to every line of a run."""

    params: SamplingParams
    max_length: int | None = None
    truncate: Side | None = None
    skip_lines: Collection[int] = ()
    leaves_room: bool = False
    """Set if `max_length` is the whole context. The bridge then truncates to fit the reply too."""
    prompt_column: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.params, SamplingParams):
            raise InputError(
                f"the parameters must be a SamplingParams, not {describe(self.params)}"
            )
        if self.prompt_column is not None:
            check_name(self.prompt_column, "prompt_column")
        # The bridge checks these two only after its engine has started, which can take minutes.
        budget_for(1, self.max_length, self.truncate)

    @property
    def prompt_limit(self) -> int | None:
        """The `max_length` to pass to the bridge."""
        return None if self.leaves_room else self.max_length

    def settings(self) -> dict[str, object]:
        """The job's part of the resume file."""
        return {
            "sampling_params": encode_params(self.params, "sampling_params"),
            "max_length": self.max_length,
            "truncate": self.truncate,
            "prompt_column": self.prompt_column,
        }


class Worker(Protocol):
    """Something that runs lines: one bridge, or a pool of Ray actors."""

    capacity: int
    """How many lines it runs at once."""

    async def start(self, job: Job) -> Mapping[str, object]:
        """Start, refuse a job that would fail every line, and return the engine's `identity`."""

    async def answer(self, line: Line, job: Job) -> Record:
        """Return a line's result or error record. A failure that it did not cause is raised."""


async def run(
    worker: Worker,
    job: Job,
    input_path: FilePath,
    output_path: FilePath,
    *,
    overwrite: bool,
    progress: bool | str,
) -> BatchSummary:
    """Run a file, or resume it. A string for `progress` shows the bar with that label."""
    with ExitStack() as stack:
        source = await read_input(stack, input_path)
        output = stack.enter_context(open_output(output_path, input_path, overwrite=overwrite))
        # An engine can take minutes to start, so what is known without it is compared first.
        output.check_settings({"input": source.digest, **job.settings()})
        lines = source.lines()
        summary = await asyncio.to_thread(reduce, add_record, output.replay(lines), BatchSummary())
        summary = replace(summary, resumed=summary.rows)
        output.check_settings(await worker.start(job))
        await asyncio.to_thread(output.begin)
        bar = stack.enter_context(progress_bar(source.count, summary.rows, progress))
        synced = time.monotonic()
        async with aclosing(in_order(worker, job, lines)) as records:
            async for record in records:
                output.append(record)
                summary = add_record(summary, record)
                if summary.failed:
                    bar.set_postfix(failed=summary.failed, refresh=False)
                bar.update()
                if time.monotonic() - synced > _SYNC_SECONDS:
                    await asyncio.to_thread(output.sync)
                    synced = time.monotonic()
        await asyncio.to_thread(output.sync)
        return summary


async def read_input(stack: ExitStack, path: FilePath) -> InputFile:
    """Open the input on a thread, because that reads the whole file. `stack` closes it.

    It is a daemon thread, since Ctrl-C must not wait for a pipe that stays open.
    """
    opened: Future[InputFile] = Future()
    opened.set_running_or_notify_cancel()

    def read() -> None:
        try:
            opened.set_result(stack.enter_context(open_input(path)))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=read, name="promptwire-batch-input", daemon=True).start()
    return await asyncio.wrap_future(opened)


def progress_bar(total: int, done: int, progress: bool | str) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return tqdm(
        total=total,
        initial=done,
        desc=progress if isinstance(progress, str) else None,
        unit="row",
        disable=not progress,
        smoothing=0,
        # Redraw rarely when writing to a log file, which keeps every redraw.
        mininterval=0.1 if sys.stderr.isatty() else 30,
        maxinterval=60,
    )


async def in_order(worker: Worker, job: Job, lines: Iterator[Line]) -> AsyncGenerator[Record, None]:
    """Run lines concurrently and yield their records in order, in bounded memory."""
    waiting: deque[asyncio.Task[Record]] = deque()
    changed = asyncio.Event()
    running = running_chars = 0
    has_failed = False

    async def answer(line: Line, size: int) -> Record:
        nonlocal running, running_chars, has_failed
        try:
            return await worker.answer(line, job)
        except Exception as error:
            has_failed = True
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
            while not has_failed and has_room() and (line := next(lines, None)):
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
