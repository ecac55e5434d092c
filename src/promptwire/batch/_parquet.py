"""Reads a Parquet file as lines of JSON, a few rows at a time."""

import datetime
import decimal
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from promptwire.inputs import InputError
from promptwire.inputs._json import dump, encode
from promptwire.inputs._system import needs_extra

MAGIC = b"PAR1"

_ROWS_AT_ONCE = 64
_BUFFER_BYTES = 2**20


def parquet_lines(file: BinaryIO, name: str) -> Iterator[str]:
    """Each row in the JSON form, so that it takes the same path as a line of a text file."""
    with needs_extra("parquet", "A Parquet file"):
        from pyarrow import ArrowException, parquet

    try:
        reader = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        columns = reader.schema_arrow.names
        if repeated := [column for column in columns if columns.count(column) > 1]:
            raise InputError(f"{name} has more than one column named {repeated[0]!r}")
        # pandas stores an unnamed index as a column.
        wanted = [column for column in columns if not column.startswith("__index_level_")]
        for batch in reader.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                yield dump(encode(_with_text_for_times(row), "a row"))
    except (ArrowException, OSError) as error:
        raise InputError(f"{name} is damaged or cut short: {error}") from None


def _with_text_for_times(value: object) -> object:
    """Times, decimals and UUIDs, which JSON lacks, become their usual text."""
    if isinstance(value, dict):
        return {key: _with_text_for_times(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text_for_times(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return (
        str(value) if isinstance(value, datetime.timedelta | decimal.Decimal | uuid.UUID) else value
    )
