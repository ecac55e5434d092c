"""A stage for Ray Data's `map_batches`."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy

from promptwire.batch._ray.pool import Model
from promptwire.batch._records import Record, error_record
from promptwire.batch._rows import Row
from promptwire.batch._runner import Job
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import Bridge, BridgeOptions
from promptwire.inputs import InputError, ProcessorInputs, Prompt, SamplingParams, UnsupportedError
from promptwire.inputs._checks import PROMPT_KEYS
from promptwire.inputs._json import dump, params_from_fields
from promptwire.inputs._system.concurrency import all_or_none
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side

_ADDED_COLUMNS = ("generated_text", "finish_reason", "error", "result")
# Under these keys a numeric array is a JSON list. Elsewhere it may be media or embeddings.
_JSON_KEYS = frozenset(
    {"tools", "tool_calls", "chat_template_kwargs", "mm_processor_kwargs", "sampling_params"}
)


class Generate:
    """A callable class for `Dataset.map_batches`. Each of its actors opens one engine.

    Args:
        model: What the actor opens a `Bridge` on.
        params: The sampling parameters. A `sampling_params` column replaces single fields.
        to_prompt: Makes the prompt from a row. By default the prompt consists of the columns that
            are named like a prompt's keys, such as `prompt` or `messages`.
        max_length: The limit on a prompt's tokens.
        truncate: The side on which a longer prompt is cut. By default it is an error.
        **options: The options of `Bridge`.

    Raises:
        InputError: An option is invalid, or `params` would fail on every row.
        UnsupportedError: The engine cannot run the model or apply `params`.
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
        """Generate a reply for each row of a batch.

        Args:
            batch: Columns by name, in Ray Data's `"numpy"` batch format.

        Returns:
            The batch with four more text columns: `generated_text`, `finish_reason`, `error`
            (empty unless the row is bad) and `result` (the JSON that a batch run would write).

        Raises:
            InputError: The batch has another format, has no prompt column, or already has one
                of the four columns.
            EngineError: The engine failed.
        """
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
        return {**batch, **dict(zip(_ADDED_COLUMNS, added, strict=True))}

    def _check_columns(self, batch: object) -> None:
        if not isinstance(batch, Mapping):
            raise InputError(f'Generate takes batch_format="numpy", not {describe(batch)}')
        if taken := sorted(batch.keys() & _ADDED_COLUMNS):
            raise InputError(f"the dataset has a column {taken[0]!r}, which Generate would replace")
        if self._to_prompt is None and not _prompt_columns(batch):
            raise InputError(
                f"none of the columns {', '.join(batch)} is a prompt's key, such as prompt or "
                "messages; rename one, or give to_prompt"
            )

    async def _answer(self, row: dict[str, object]) -> Record:
        try:
            params = self._job.params
            if (fields := _from_arrow(row.get("sampling_params"), "sampling_params")) is not None:
                params = params_from_fields(fields, "sampling_params", params)
            prompt: Any = (
                {key: _from_arrow(row[key], key) for key in _prompt_columns(row)}
                if self._to_prompt is None
                else self._to_prompt(row)
            )
            return await self._worker.run_row(Row(0, {}, prompt, params), self._job)
        except (InputError, UnsupportedError) as error:
            return error_record(0, {}, error)


def _prompt_columns(row: Mapping[str, object]) -> list[str]:
    return [key for key in row if key in PROMPT_KEYS and (key != "data" or "data_format" in row)]


def _from_arrow(cell: object, key: str, is_json: bool = False) -> object:
    """Undo Arrow's conversions: lists became arrays, and dicts got other rows' keys as null."""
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
