"""An output file, which is also the record of how far its run has come.

Results are only appended, in input order, so whatever stops a run leaves whole lines and at most
one torn line. Beside it, `NAME.resume.json` holds the input's digest and the settings.
"""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from promptwire.batch._locking import try_lock
from promptwire.batch._records import VERSION, Record, record_of
from promptwire.batch._source import FilePath, Line
from promptwire.inputs import InputError
from promptwire.inputs._json import dump, parse
from promptwire.inputs._system import replace_file

_FORMAT = "promptwire-batch"
_START_AGAIN = "choose another output, or start again with --overwrite (overwrite=True)"


class Journal:
    """A locked output file. Nothing in it changes until `begin`."""

    def __init__(self, file: io.FileIO, path: Path, overwrite: bool) -> None:
        self._file = file
        self._path = path
        real = path.resolve()
        self._settings_path = real.with_name(f"{real.name}.resume.json")
        self._resumes = not overwrite and os.fstat(file.fileno()).st_size > 0
        self._settings = self._stored_settings() if self._resumes else {}
        self._end = 0

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Take these settings, or refuse them if the rows so far were made with others."""
        settings = json.loads(dump(settings))
        if not self._resumes:
            self._settings |= settings
        for name, value in settings.items():
            if (stored := self._settings.get(name)) != value:
                raise InputError(
                    f"{self._path} was made {_difference(name, stored, value)}; {_START_AGAIN}"
                )

    def replay(self, lines: Iterator[Line]) -> Iterator[Record]:
        """The records so far. It takes from `lines` just the ones that they answer."""
        if not self._resumes:
            return
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for count, text in enumerate(reader, 1):
                # After a power cut, blocks that were never written read as zeros.
                if not text.endswith(b"\n") or b"\0" in text:
                    return
                try:
                    record = record_of(json.loads(text))
                    in_order = record.line == next(lines).number
                except (
                    ValueError,
                    TypeError,
                    KeyError,
                    OverflowError,
                    RecursionError,
                    StopIteration,
                ):
                    in_order = False
                if not in_order:
                    raise InputError(
                        f"line {count} of {self._path} is not the result that a run wrote there, "
                        f"so the file was edited; {_START_AGAIN}"
                    )
                self._end += len(text)
                yield record

    def begin(self) -> None:
        """Drop what follows the replayed records, and store the settings of a new run."""
        if os.fstat(self._file.fileno()).st_size != self._end:
            self._file.truncate(self._end)
            # Old rows must be gone before new settings can vouch for them.
            self.sync()
        if not self._resumes:
            document = {"format": _FORMAT, "version": VERSION, "settings": self._settings}
            replace_file(self._settings_path, dump(document, indent=1) + "\n")

    def append(self, record: Record) -> None:
        data = memoryview(f"{record.json}\n".encode())
        with self._naming_the_file():
            while data:
                data = data[os.write(self._file.fileno(), data) :]

    def sync(self) -> None:
        with self._naming_the_file():
            os.fsync(self._file.fileno())

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write {self._path}: {error.strerror}; "
                "the rows so far are kept, and the same command resumes",
            ) from error

    def _stored_settings(self) -> dict[str, Any]:
        path = self._settings_path
        try:
            document = parse(path.read_bytes(), str(path))
        except FileNotFoundError:
            raise InputError(
                f"{self._path} exists, but has no {path.name} to resume from; {_START_AGAIN}"
            ) from None
        except InputError as error:
            raise InputError(f"{error}; {_START_AGAIN}") from None
        match document:
            case {"format": kind, "version": version, "settings": dict(settings)} if (
                kind == _FORMAT and version == VERSION
            ):
                return settings
        raise InputError(f"{path} is no resume file of version {VERSION}; {_START_AGAIN}")


def _difference(name: str, stored: object, value: object) -> str:
    if name == "input":
        return "from another input"
    if name.endswith("_digest"):
        return f"with other settings: the {name.removesuffix('_digest').replace('_', ' ')} changed"
    if isinstance(stored, dict) and isinstance(value, dict):
        name = next(
            key for key in {**stored, **value} if stored.get(key, ...) != value.get(key, ...)
        )
        old, new = (dump(side[name]) if name in side else "unset" for side in (stored, value))
    else:
        old, new = dump(stored), dump(value)
    return f"with other settings: {name} was {old[:200]}, and is now {new[:200]}"


@contextmanager
def open_journal(output: FilePath, source: FilePath, *, overwrite: bool) -> Iterator[Journal]:
    path = Path(output)
    if os.fspath(output) == "-" or (path.exists() and not path.is_file()):
        raise InputError(f"the output must be a file, which a run can resume from, not {path}")
    if path.exists() and os.path.exists(source) and path.samefile(source):
        raise InputError(f"{path} is both the input and the output")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        if not try_lock(file):
            raise InputError(
                f"another run is writing {path}; wait for it, or choose another output"
            )
        yield Journal(file, path, overwrite)
