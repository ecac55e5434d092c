"""Reads JSON Lines or Parquet line by line, in memory that does not grow with the file."""

import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, NamedTuple, TypeAlias, cast

from promptwire.batch._parquet import MAGIC, parquet_lines
from promptwire.inputs import InputError

FilePath: TypeAlias = str | os.PathLike[str]

MAX_LINE_CHARS = 512 * 2**20

_HEAD_BYTES = 2**16
_PIECE_CHARS = 2**20
# Files that were joined have a BOM in the middle, and a DOS file may end with Ctrl-Z.
_BLANK = " \t\r\n\ufeff\x1a"


class Line(NamedTuple):
    """A line of the input that is not blank."""

    number: int
    """Counted from 1, blank lines included, as an editor shows it."""
    text: str | None
    """`None` for a line that is longer than the limit."""
    is_table_row: bool = False
    """It comes from a table, where a null stands for a key that the row lacks."""


class InputFile:
    """An open input file. Creating it reads the file once, for its `digest` and line `count`."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.count = 0
        self._file = file
        self._stat = self._size_and_mtime()
        digest = hashlib.sha256()
        first = last = ""
        for number, text, _ in self.lines():
            self.count += 1
            digest.update(f"{number} {text}\n".encode(errors="surrogatepass"))
            last = (text or "").lstrip()
            first = first or last
        if first in ("[", "{", "[{") and last in ("]", "}", "}]"):
            raise InputError(
                f"{name} is one JSON value over several lines, but JSON Lines has a whole prompt "
                "on each line; `jq -c '.[]'` converts a list"
            )
        self.digest = digest.hexdigest()

    def lines(self) -> Iterator[Line]:
        """The lines that are not blank, from the start. Only one pass may run at a time."""
        self._file.seek(0)
        is_table = self._file.read(len(MAGIC)) == MAGIC
        try:
            texts = (
                parquet_lines(self._file, self.name) if is_table else _bounded_lines(self._text())
            )
            for number, line in enumerate(texts, 1):
                if self._size_and_mtime() != self._stat:
                    raise InputError(f"{self.name} changed while it was being read")
                if line is None or line.strip(_BLANK):
                    yield Line(number, line and line.rstrip(_BLANK), is_table)
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is damaged or cut short: {error}") from None

    def _text(self) -> io.TextIOWrapper:
        self._file.seek(0)
        zipped = self._file.read(2) == b"\x1f\x8b"
        self._file.seek(0)
        stream = gzip.GzipFile(fileobj=self._file, mode="rb") if zipped else self._file
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        encoding = json.detect_encoding(head)
        return _NonClosingText(
            cast(BinaryIO, stream),
            encoding,
            # An invalid byte must fail only its own line, so it is reported when that is parsed.
            "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass",
            newline=None if b"\r" in head and b"\n" not in head else "\n",
        )

    def _size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class _NonClosingText(io.TextIOWrapper):
    def close(self) -> None:
        """Leave the file open for the next pass."""


def _bounded_lines(text: io.TextIOWrapper) -> Iterator[str | None]:
    """Each line, or None for one that is over the limit, whose rest is skipped in pieces."""
    while line := text.readline(MAX_LINE_CHARS + 1):
        is_too_long = len(line) > MAX_LINE_CHARS
        while is_too_long and line and not line.endswith("\n"):
            line = text.readline(_PIECE_CHARS)
        yield None if is_too_long else line


@contextmanager
def open_input(path: FilePath) -> Iterator[InputFile]:
    """Open a file, or standard input for `-`. A pipe is copied, since it is read twice."""
    name = os.fspath(path)
    with ExitStack() as stack:
        file: BinaryIO = stack.enter_context(
            open(0 if name == "-" else name, "rb", closefd=name != "-")
        )
        if name == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            copy.flush()
            file = copy
        yield InputFile(file, "standard input" if name == "-" else name)
