"""A dry run: checks every line of a file and counts its tokens, with no engine."""

import dataclasses
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from typing import get_args

from promptwire.batch._input import FilePath
from promptwire.batch._openai import OpenAIRow
from promptwire.batch._records import BatchSummary, LineError, Record, add_record
from promptwire.batch._rows import Row
from promptwire.batch._runner import Job, in_order, progress_bar, read_input
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import AsyncBridge, Capabilities, EngineOutput, EngineRequest, Feature
from promptwire.inputs import EngineError, SamplingParams, ids_of, prompt_side
from promptwire.preprocess import InputPreprocessor

_CONCURRENCY = 8


class _PermissiveEngine:
    """An engine that declares everything, so only the checks that every engine shares can fail."""

    capabilities = Capabilities(
        name="absent",
        features=frozenset(get_args(Feature)),
        parameters=frozenset(SamplingParams.__dataclass_fields__),
        processes_media=True,
    )

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        raise EngineError("a check sends nothing")

    async def aclose(self) -> None:
        pass


class _CheckingWorker(BridgeWorker):
    """A worker that checks each row and generates nothing."""

    async def run_row(self, row: Row | OpenAIRow, job: Job) -> Record:
        prompts = row.request.prompts if isinstance(row, OpenAIRow) else [row.prompt]
        params = _without_extra_args(
            row.request.params if isinstance(row, OpenAIRow) else row.params
        )
        count = 0
        for prompt in prompts:
            inputs = await self.bridge.check(
                prompt, params, max_length=job.prompt_limit, truncate=job.truncate
            )
            count += len(ids_of(prompt_side(inputs)))
        return Record("", row.line, prompt_tokens=count)


def _without_extra_args(params: SamplingParams) -> SamplingParams:
    # Only a real engine knows which `extra_args` it takes.
    return params.replace(extra_args=None) if params.extra_args else params


async def check_file(
    preprocessor: InputPreprocessor,
    job: Job,
    path: FilePath,
    progress: bool,
    on_error: Callable[[LineError], object] | None,
) -> BatchSummary:
    job = dataclasses.replace(job, params=_without_extra_args(job.params))
    summary = BatchSummary()
    async with AsyncBridge(preprocessor, engine=_PermissiveEngine()) as bridge:
        with ExitStack() as stack:
            source = await read_input(stack, path)
            worker = _CheckingWorker(bridge, _CONCURRENCY)
            await worker.start(job)
            bar = stack.enter_context(progress_bar(source.count, 0, progress))
            async with aclosing(in_order(worker, job, source.lines())) as records:
                async for record in records:
                    summary = add_record(summary, record)
                    bar.update()
                    if record.error is not None and on_error is not None:
                        with bar.external_write_mode():
                            on_error(LineError(record.line, record.error))
    return summary
