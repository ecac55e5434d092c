"""A run with no engine: every line is checked and its tokens are counted."""

from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from typing import Any, get_args

from promptwire.batch._records import BatchSummary, LineError, Record, Tally
from promptwire.batch._runner import Job, in_order, progress_bar, read_source
from promptwire.batch._source import FilePath
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import AsyncBridge, Capabilities, EngineOutput, EngineRequest, Feature
from promptwire.inputs import (
    EngineError,
    ProcessorInputs,
    Prompt,
    SamplingParams,
    ids_of,
    prompt_side,
)
from promptwire.preprocess import InputPreprocessor

_THREADS = 8


class _AnyEngine:
    """Declares everything, so that a bridge makes just the checks that hold on every engine."""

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


class _Checker(BridgeWorker):
    async def reply(
        self,
        line: int,
        label: dict[str, Any],
        prompt: Prompt | ProcessorInputs,
        params: SamplingParams,
        job: Job,
    ) -> Record:
        inputs = await self.bridge.check(
            prompt, _without_extras(params), max_length=job.prompt_limit, truncate=job.truncate
        )
        return Record("", line, prompt_tokens=len(ids_of(prompt_side(inputs))))


def _without_extras(params: SamplingParams) -> SamplingParams:
    # Only an engine knows its own `extra_args`.
    return params.replace(extra_args=None) if params.extra_args else params


async def check(
    preprocessor: InputPreprocessor,
    job: Job,
    path: FilePath,
    *,
    progress: bool,
    on_error: Callable[[LineError], object] | None,
) -> BatchSummary:
    job = Job(_without_extras(job.params), job.max_length, job.truncate)
    tally = Tally()
    async with AsyncBridge(preprocessor, engine=_AnyEngine()) as bridge:
        with ExitStack() as stack:
            source = await read_source(stack, path)
            worker = _Checker(bridge, _THREADS)
            await worker.start(job)
            bar = stack.enter_context(progress_bar(source.count, 0, progress))
            async with aclosing(in_order(worker, job, source.lines())) as records:
                async for record in records:
                    tally.add(record)
                    bar.update()
                    if record.error is not None and on_error is not None:
                        with bar.external_write_mode():
                            on_error(LineError(record.line, record.error))
    return tally.summary()
