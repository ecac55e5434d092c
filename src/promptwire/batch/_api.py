"""The public functions of batch runs."""

from collections.abc import Callable, Iterable
from typing import Unpack

from typing_extensions import TypedDict

from promptwire.batch._blocking import run_on_new_loop
from promptwire.batch._check import check_file
from promptwire.batch._input import FilePath
from promptwire.batch._records import BatchSummary, LineError
from promptwire.batch._runner import DEFAULT_CONCURRENCY, Job, Worker, run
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
    """The keyword options of `run_batch`, which describes them."""

    max_length: int | None
    truncate: Side | None
    prompt_column: str | None
    concurrency: int
    skip_lines: Iterable[int]
    overwrite: bool
    progress: bool


class CheckedOptions:
    """A run's options after their checks, with the defaults filled in."""

    def __init__(self, params: SamplingParams | None, options: RunOptions) -> None:
        check_keys(options, RunOptions.__annotations__, noun="option")
        self.job = Job(
            SamplingParams() if params is None else params,
            options.get("max_length"),
            options.get("truncate"),
            frozenset(check_ids(list(options.get("skip_lines", ())), "skip_lines", low=1)),
            prompt_column=options.get("prompt_column"),
        )
        concurrency = options.get("concurrency", DEFAULT_CONCURRENCY)
        self.concurrency = check_int(concurrency, "concurrency", 1, 2**16)
        self.overwrite = check_bool(options.get("overwrite", False), "overwrite")
        self.progress = check_bool(options.get("progress", True), "progress")

    async def run(self, worker: Worker, input: FilePath, output: FilePath) -> BatchSummary:
        return await run(
            worker, self.job, input, output, overwrite=self.overwrite, progress=self.progress
        )


def run_batch(
    bridge: Bridge,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """Run a file of prompts, and write one result for each line, in order.

    If `output` holds part of the same run, the run resumes from there. A bad line gets an error
    record and does not stop the run.

    Args:
        bridge: Runs the prompts. It is left open.
        input: JSON Lines, which may be gzipped or an OpenAI batch file; or Parquet. `"-"` is
            standard input.
        output: The file of results. The run's settings are stored beside it.
        params: The sampling parameters, by default the bridge's. A line's `sampling_params`
            replace single fields.
        **options: `max_length` and `truncate` are as for `Bridge.complete`. `concurrency` is how
            many lines the engine is given at once (128). `skip_lines` are line numbers that get
            an error record and are not sent. `overwrite=True` starts again, whatever `output`
            holds. `progress=False` hides the progress bar on standard error. `prompt_column`
            names the column of a dataset that holds the prompt; the others are copied to the
            result's `columns`.

    Returns:
        The totals over the whole file, including the rows of earlier runs.

    Raises:
        InputError: An option is invalid, the input is not JSON Lines, or the output cannot be
            resumed with this input and these settings.
        UnsupportedError: The engine cannot apply `params`, or a line needs a missing library.
        EngineError: The engine failed. The run can be resumed.
        OSError: A file cannot be read or written. The run can be resumed.
    """
    if not isinstance(bridge, Bridge):
        raise InputError(
            f"run_batch takes a Bridge, not {describe(bridge)}; an AsyncBridge has run_batch_async"
        )
    return bridge.run(run_batch_async(bridge.async_bridge, input, output, params, **options))


async def run_batch_async(
    bridge: AsyncBridge,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """`run_batch` for an `AsyncBridge`, with the same arguments, result and errors.

    A bridge that has not started is started only after both files have been checked.
    """
    if not isinstance(bridge, AsyncBridge):
        raise InputError(f"run_batch_async takes an AsyncBridge, not {describe(bridge)}")
    checked = CheckedOptions(bridge.sampling_params if params is None else params, options)
    return await checked.run(BridgeWorker(bridge, checked.concurrency), input, output)


@checks_keywords
def check_batch(
    preprocessor: InputPreprocessor,
    input: FilePath,
    params: SamplingParams | None = None,
    *,
    max_length: int | None = None,
    truncate: Side | None = None,
    prompt_column: str | None = None,
    progress: bool = True,
    on_error: Callable[[LineError], object] | None = None,
) -> BatchSummary:
    """Check every line against the model and count its tokens, with no engine and no output.

    Args:
        preprocessor: The model's preprocessor.
        input: The file of prompts, as for `run_batch`.
        params: The sampling parameters that the run would use.
        max_length: The limit on a prompt's tokens.
        truncate: The side on which a longer prompt is cut. By default it is an error.
        prompt_column: The column that holds the prompt, as for `run_batch`.
        progress: Show a progress bar on standard error.
        on_error: Called for each bad line, in order. The summary keeps only the first 100.

    Returns:
        The totals over the file. `generated_tokens` and `resumed` are 0.

    Raises:
        InputError: An option is invalid, or the input is not JSON Lines.
        UnsupportedError: A line needs a missing library.
        OSError: The input cannot be read.
    """
    if not isinstance(preprocessor, InputPreprocessor):
        raise InputError(f"check_batch takes an InputPreprocessor, not {describe(preprocessor)}")
    job = Job(
        SamplingParams() if params is None else params,
        max_length,
        truncate,
        prompt_column=prompt_column,
    )
    return run_on_new_loop(check_file(preprocessor, job, input, progress, on_error))
