"""The public functions of batch runs."""

from collections.abc import Callable, Iterable
from typing import Unpack

from typing_extensions import TypedDict

from promptwire.batch._blocking import run_on, run_on_new_loop
from promptwire.batch._check import check
from promptwire.batch._records import BatchSummary, LineError
from promptwire.batch._runner import DEFAULT_CONCURRENCY, Job, run
from promptwire.batch._source import FilePath
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import AsyncBridge, Bridge
from promptwire.inputs import InputError, SamplingParams
from promptwire.inputs._values import (
    check_bool,
    check_ids,
    check_int,
    check_keys,
    checks_keywords,
    describe,
)
from promptwire.preprocess import InputPreprocessor
from promptwire.preprocess._prepare import Side


class RunOptions(TypedDict, total=False):
    max_length: int | None
    truncate: Side | None
    concurrency: int
    """How many lines one engine is given at once."""
    skip_lines: Iterable[int]
    """Lines that get an error record and are not sent, such as one that crashes the engine."""
    overwrite: bool
    """Start again, whatever the output holds."""
    progress: bool
    """Show a progress bar on standard error."""


class Run:
    """A run's checked options."""

    def __init__(self, params: SamplingParams | None, options: RunOptions) -> None:
        check_keys(options, RunOptions.__annotations__, noun="option")
        self.job = Job(
            SamplingParams() if params is None else params,
            options.get("max_length"),
            options.get("truncate"),
            frozenset(check_ids(list(options.get("skip_lines", ())), "skip_lines", low=1)),
        )
        self.concurrency = check_int(
            options.get("concurrency", DEFAULT_CONCURRENCY), "concurrency", 1, 2**16
        )
        self.overwrite = check_bool(options.get("overwrite", False), "overwrite")
        self.progress = check_bool(options.get("progress", True), "progress")


def run_batch(
    bridge: Bridge,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """Run a JSON Lines file of prompts, and write a result for each line, in order.

    If `output` holds a part of the same run, the run goes on from there. A bad line gives an error
    record, which `BatchSummary.failed` counts. A failure of the engine or the disk is raised, and
    leaves the run resumable. A line's `sampling_params` change single fields of `params`, which
    default to the bridge's.
    """
    if not isinstance(bridge, Bridge):
        raise InputError(
            f"run_batch takes a Bridge, not {describe(bridge)}; an AsyncBridge has run_batch_async"
        )
    return run_on(bridge, run_batch_async(bridge.async_bridge, input, output, params, **options))


async def run_batch_async(
    bridge: AsyncBridge,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """`run_batch` on an `AsyncBridge`, which is started only once the files have been checked."""
    if not isinstance(bridge, AsyncBridge):
        raise InputError(f"run_batch_async takes an AsyncBridge, not {describe(bridge)}")
    plan = Run(bridge.sampling_params if params is None else params, options)
    worker = BridgeWorker(bridge, plan.concurrency)
    return await run(
        worker, plan.job, input, output, overwrite=plan.overwrite, progress=plan.progress
    )


@checks_keywords
def check_batch(
    preprocessor: InputPreprocessor,
    input: FilePath,
    params: SamplingParams | None = None,
    *,
    max_length: int | None = None,
    truncate: Side | None = None,
    progress: bool = True,
    on_error: Callable[[LineError], object] | None = None,
) -> BatchSummary:
    """Check every line against the model and count its tokens, with no engine and no output.

    `on_error` is called for each bad line, in order; the summary keeps only the first 100.
    """
    if not isinstance(preprocessor, InputPreprocessor):
        raise InputError(f"check_batch takes an InputPreprocessor, not {describe(preprocessor)}")
    job = Job(SamplingParams() if params is None else params, max_length, truncate)
    return run_on_new_loop(check(preprocessor, job, input, progress=progress, on_error=on_error))
