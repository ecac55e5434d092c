from collections.abc import Iterator
from typing import BinaryIO

class _Schema:
    names: list[str]

class _RecordBatch:
    def to_pylist(self, *, maps_as_pydicts: str) -> list[dict[str, object]]: ...

class ParquetFile:
    schema_arrow: _Schema
    def __init__(self, source: BinaryIO, *, buffer_size: int, pre_buffer: bool) -> None: ...
    def iter_batches(
        self, batch_size: int, *, columns: list[str], use_threads: bool
    ) -> Iterator[_RecordBatch]: ...
