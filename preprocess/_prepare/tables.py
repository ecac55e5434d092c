"""Tables as batches: a prompt for each row of a dataset, a DataFrame or an Arrow table.

None of their libraries is imported here, since a caller who has a table has imported its own.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from promptwire.inputs import InputError
from promptwire.inputs._checks import PROMPT_KEYS
from promptwire.inputs._system import is_array
from promptwire.inputs._values import check_keys

# In these a null can be the caller's own, so their checks decide what it means.
_KEPT_AS_GIVEN = frozenset({"messages", "tools", "data", "multi_modal_data"})
# pandas stores an unnamed index under this name, and Arrow shows it as a column.
_INDEX_COLUMN = "__index_level_0__"


def table_rows(table: Any) -> Iterable[dict[str, object]] | None:
    """Each row of a table as a dict, with `None` for a null. `None` if the value is no table."""
    if _is_instance(table, "datasets", "Dataset"):
        if table.format["type"] != "custom":
            table = table.with_format(None, columns=table.format["columns"])
        return map(dict, table)
    if _is_instance(table, "datasets", "IterableDataset"):
        return map(dict, table.with_format(None))
    if _is_instance(table, "pandas", "DataFrame"):
        names = _unique(list(table.columns))
        cells = table.astype(object).where(table.notna(), None)
        return (dict(zip(names, row, strict=True)) for row in cells.itertuples(False, None))
    if _is_instance(table, "pyarrow", "Table", "RecordBatch"):
        _unique(table.column_names)
        return map(dict, table.to_pylist(maps_as_pydicts="strict"))
    return None


def row_prompt(row: Mapping[str, object], path: str) -> dict[str, object]:
    """The prompt in a row, without the nulls that a table puts where a row lacks a key.

    Raises:
        InputError: The row has a value in a column that is no key of a prompt.
    """
    prompt = without_nulls(row)
    prompt.pop(_INDEX_COLUMN, None)
    # Processed inputs have keys of their own, which their checks know.
    if "type" not in prompt:
        try:
            check_keys(prompt, PROMPT_KEYS, path, noun="column")
        except InputError as error:
            raise InputError(f"{error} (rename that column, or leave it out)") from None
    if isinstance(rows := prompt.get("prompt_embeds"), list):
        import numpy

        try:
            prompt["prompt_embeds"] = numpy.array(rows, numpy.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}.prompt_embeds is not a matrix of floats: {error}") from error
    return prompt


def without_nulls(record: Mapping[str, object]) -> dict[str, object]:
    """A table's record without its nulls, except those that may be the caller's own."""
    return {
        key: value if key in _KEPT_AS_GIVEN else _plain(value)
        for key, value in record.items()
        if value is not None
    }


def _plain(value: object) -> object:
    if is_array(value) and value.ndim == 1:
        # pandas reads each of Arrow's lists as an array.
        value = value.tolist()
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_plain(item) for item in value]
    return without_nulls(value) if isinstance(value, dict) else value


def _unique(columns: list[str]) -> list[str]:
    for name in columns:
        if columns.count(name) > 1:
            raise InputError(f"the table has {columns.count(name)} columns named {name!r}")
    return columns


def _is_instance(value: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name, ()) for name in classes))
