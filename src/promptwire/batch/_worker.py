"""Runs lines on one bridge. A bad line becomes an error record; other failures are raised."""

import asyncio
from collections.abc import Mapping

from promptwire.batch._identity import identity
from promptwire.batch._input import Line
from promptwire.batch._openai import OpenAIRow, openai_error_record, openai_record
from promptwire.batch._records import Record, error_record, result_record
from promptwire.batch._rows import Row, read_row
from promptwire.batch._runner import Job
from promptwire.engine_bridge import AsyncBridge
from promptwire.inputs import InputError, SamplingParams, UnsupportedError

# A longer line may hold tensors or images, and decoding those would block the event loop.
_MAX_INLINE_CHARS = 2**16


class BridgeWorker:
    """A `Worker` that runs up to `capacity` lines at once on one bridge."""

    def __init__(self, bridge: AsyncBridge, capacity: int) -> None:
        self.bridge = bridge
        self.capacity = capacity

    async def start(self, job: Job) -> Mapping[str, object]:
        await self.bridge.start()
        await self._check_job(job)
        return await asyncio.to_thread(identity, self.bridge)

    async def answer(self, line: Line, job: Job) -> Record:
        limits = self.bridge.preprocessor.limits
        if len(line.text or "") > _MAX_INLINE_CHARS:
            row = await asyncio.to_thread(read_row, line, job, limits)
        else:
            row = read_row(line, job, limits)
        if isinstance(row, Record):
            return row
        try:
            return await self.run_row(row, job)
        except (InputError, UnsupportedError) as error:
            if isinstance(row, OpenAIRow):
                return openai_error_record(row.line, row.custom_id, error)
            return error_record(row.line, row.label, error)

    async def run_row(self, row: Row | OpenAIRow, job: Job) -> Record:
        """Generate the reply to a row. Every error is raised."""
        if isinstance(row, OpenAIRow):
            results = await self.bridge.complete_batch(
                row.request.prompts,
                row.request.params,
                max_length=job.prompt_limit,
                truncate=job.truncate,
            )
            return await asyncio.to_thread(openai_record, row, results, self.bridge.preprocessor)
        result = await self.bridge.complete(
            row.prompt, row.params, max_length=job.prompt_limit, truncate=job.truncate
        )
        return result_record(row.line, row.label, result)

    async def _check_job(self, job: Job) -> None:
        """Try the job on a one-token prompt, so that settings that fail every line raise once."""
        try:
            await self.bridge.check([0], SamplingParams())
        except InputError:
            return  # This model needs more than ids, so the probe cannot test the settings.
        await self.bridge.check([0], job.params, max_length=job.prompt_limit, truncate=job.truncate)
