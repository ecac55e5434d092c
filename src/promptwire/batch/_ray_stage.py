"""A stage for Ray Data's `map_batches`."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy

from promptwire.batch._records import Record, error_record
from promptwire.batch._runner import Job
from promptwire.batch._worker import BridgeWorker, Model, is_missing_library
from promptwire.engine_bridge import Bridge, BridgeOptions
from promptwire.inputs import InputError, ProcessorInputs, Prompt, SamplingParams, UnsupportedError
from promptwire.inputs._checks import PROMPT_KEYS
from promptwire.inputs._json import dump, params_from_fields
from promptwire.inputs._system.concurrency import all_or_none
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side

_ADDED = ("generated_text", "finish_reason", "error", "result")
# Under these keys an array of numbers was a list. Elsewhere it may be media or embeddings.
_JSON_KEYS = frozenset(
    {"tools", "tool_calls", "chat_template_kwargs", "mm_processor_kwargs", "sampling_params"}
)


class Generate:
    """A callable class for `Dataset.map_batches`. Each of its actors opens one engine.

    A row's prompt is its columns that are named as a prompt's keys, such as `prompt` or `messages`,
    unless `to_prompt` makes it from the row. A `sampling_params` column changes single fields of
    `params`. Other options are those of `Bridge`.

    Four columns of text are added: `generated_text`, `finish_reason`, `error` (empty but for a bad
    row) and `result`, the JSON that a batch run would write. A failure of the engine is raised.
    """

    def __init__(
        self,
        model: Model,
        params: SamplingParams | None = None,
        *,
        to_prompt: Callable[[dict[str, Any]], Prompt | ProcessorInputs] | None = None,
        max_length: int | None = None,
        truncate: Side | None = None,
        **options: Unpack[BridgeOptions],
    ) -> None:
        params = params or options.get("sampling_params") or SamplingParams()
        self._job = Job(params, max_length, truncate)
        self._to_prompt = to_prompt
        self._bridge = Bridge(model, **options)
        self._worker = BridgeWorker(self._bridge.async_bridge, 1)
        self._bridge.run(self._worker.start(self._job))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        self._check_columns(batch)
        rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
        records = self._bridge.run(all_or_none(map(self._answer, rows)))
        results = [json.loads(record.json) for record in records]
        columns = (
            [result.get("text", "") for result in results],
            [result.get("finish_reason", "") for result in results],
            [result["error"]["message"] if "error" in result else "" for result in results],
            [dump({key: result[key] for key in result if key != "line"}) for result in results],
        )
        # NumPy's own strings would drop trailing NULs, and be as wide as the longest reply.
        added = (numpy.array(column, dtype=object) for column in columns)
        return {**batch, **dict(zip(_ADDED, added, strict=True))}

    def _check_columns(self, batch: Mapping[str, Any]) -> None:
        if not isinstance(batch, Mapping):
            raise InputError(f'Generate takes batch_format="numpy", not {describe(batch)}')
        if taken := sorted(batch.keys() & _ADDED):
            raise InputError(f"the dataset has a column {taken[0]!r}, which Generate would replace")
        if self._to_prompt is None and not _prompt_columns(batch):
            raise InputError(
                f"none of the columns {', '.join(batch)} is a prompt's key, such as prompt or "
                "messages; rename one, or give to_prompt"
            )

    async def _answer(self, row: dict[str, Any]) -> Record:
        try:
            params = self._job.params
            if (fields := _from_arrow(row.get("sampling_params"), "sampling_params")) is not None:
                params = params_from_fields(fields, "sampling_params", params)
            prompt: Any = (
                {key: _from_arrow(row[key], key) for key in _prompt_columns(row)}
                if self._to_prompt is None
                else self._to_prompt(row)
            )
            return await self._worker.reply(0, {}, prompt, params, self._job)
        except (InputError, UnsupportedError) as error:
            if is_missing_library(error):
                raise
            return error_record(0, {}, error)


def _prompt_columns(row: Mapping[str, Any]) -> list[str]:
    return [key for key in row if key in PROMPT_KEYS and (key != "data" or "data_format" in row)]


def _from_arrow(cell: Any, key: str, is_json: bool = False) -> Any:
    """Undo Arrow: it makes lists into arrays, and fills a dict with other rows' keys as null."""
    is_json = is_json or key in _JSON_KEYS
    if isinstance(cell, numpy.ndarray) and (is_json or cell.dtype.kind in "OU"):
        cell = cell.tolist()
    if isinstance(cell, list):
        return [_from_arrow(item, key, is_json) for item in cell]
    if isinstance(cell, dict):
        plain = {name: _from_arrow(item, name, is_json) for name, item in cell.items()}
        return {name: item for name, item in plain.items() if item is not None}
    if isinstance(cell, numpy.generic):
        cell = cell.item()
    return None if isinstance(cell, float) and math.isnan(cell) else cell
