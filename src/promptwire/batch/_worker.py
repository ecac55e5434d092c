"""Answers lines with one bridge, and tells a bad line from a failure of the run."""

import asyncio
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from promptwire.batch._identity import identity
from promptwire.batch._records import Record, error_record, result_record
from promptwire.batch._rows import read_row
from promptwire.batch._runner import Job
from promptwire.batch._source import Line
from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import InputError, ProcessorInputs, Prompt, SamplingParams, UnsupportedError

if TYPE_CHECKING:
    import torch

    from promptwire.preprocess import InputPreprocessor

Model: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | InputPreprocessor"
"""What a bridge can be opened on."""

# A longer line may hold tensors or images, which would stall the loop while they are decoded.
_INLINE_CHARS = 2**16


class BridgeWorker:
    def __init__(self, bridge: AsyncBridge, capacity: int) -> None:
        self.bridge = bridge
        self.capacity = capacity

    async def start(self, job: Job) -> Mapping[str, Any]:
        await self.bridge.start()
        await self._check_job(job)
        return await asyncio.to_thread(identity, self.bridge)

    async def answer(self, line: Line, job: Job) -> Record:
        label: dict[str, Any] = {}
        limits = self.bridge.preprocessor.limits

        def read() -> tuple[Prompt | ProcessorInputs, SamplingParams]:
            row = read_row(line, limits)
            label.update(row.label)
            if line.number in job.skip_lines:
                raise InputError("the line was skipped on request")
            return row.request(job.params, limits)

        try:
            is_long = len(line.text or "") > _INLINE_CHARS
            prompt, params = await asyncio.to_thread(read) if is_long else read()
            return await self.reply(line.number, label, prompt, params, job)
        except (InputError, UnsupportedError) as error:
            if is_missing_library(error):
                raise
            return error_record(line.number, label, error)

    async def reply(
        self,
        line: int,
        label: dict[str, Any],
        prompt: Prompt | ProcessorInputs,
        params: SamplingParams,
        job: Job,
    ) -> Record:
        result = await self.bridge.complete(
            prompt, params, max_length=job.prompt_limit, truncate=job.truncate
        )
        return result_record(line, label, result)

    async def _check_job(self, job: Job) -> None:
        """Settings that fail every line are one error at the start, not a file of them."""
        try:
            await self.bridge.check([0], SamplingParams())
        except InputError:
            return  # The model takes no prompt of ids alone, so this one would prove nothing.
        await self.bridge.check([0], job.params, max_length=job.prompt_limit, truncate=job.truncate)


def is_missing_library(error: Exception) -> bool:
    """Such a line is sound, and runs once the library is installed."""
    return isinstance(error.__cause__, ModuleNotFoundError)
