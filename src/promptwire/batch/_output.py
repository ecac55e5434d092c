"""The output file of a run, which also shows how far the run has got.

Results are only appended, in input order, so a crash leaves complete lines and at most one
partial line. `NAME.resume.json`, beside the output, holds the input's digest and the settings.
"""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from promptwire.batch._input import FilePath, Line
from promptwire.batch._records import VERSION, Record, read_record
from promptwire.inputs import InputError
from promptwire.inputs._json import dump, parse
from promptwire.inputs._system import replace_file, try_lock

_FORMAT = "promptwire-batch"
_START_AGAIN = "choose another output, or start again with --overwrite (overwrite=True)"


class OutputFile:
    """A locked output file. Nothing in it changes until `begin`."""

    def __init__(self, file: io.FileIO, path: Path, overwrite: bool) -> None:
        self._file = file
        self._path = path
        real = path.resolve()
        self._settings_path = real.with_name(f"{real.name}.resume.json")
        self._resumes = not overwrite and os.fstat(file.fileno()).st_size > 0
        self._settings = self._stored_settings() if self._resumes else {}
        self._end = 0

    def check_settings(self, settings: Mapping[str, object]) -> None:
        """Refuse settings that differ from those of the existing rows. A new run adopts them."""
        settings = json.loads(dump(settings))
        if not self._resumes:
            self._settings |= settings
        for name, value in settings.items():
            if (stored := self._settings.get(name)) != value:
                raise InputError(
                    f"{self._path} was made {_difference(name, stored, value)}; {_START_AGAIN}"
                )

    def replay(self, lines: Iterator[Line]) -> Iterator[Record]:
        """Yield the existing records, and consume the matching input line for each."""
        if not self._resumes:
            return
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for count, text in enumerate(reader, 1):
                # After a power cut, blocks that were never written read as zeros.
                if not text.endswith(b"\n") or b"\0" in text:
                    return
                try:
                    record = read_record(json.loads(text))
                except (ValueError, RecursionError):
                    record = None
                line = next(lines, None)
                if record is None or line is None or record.line != line.number:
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
            # Otherwise a crash could leave old rows beside the new settings.
            self.sync()
        if not self._resumes:
            document = {"format": _FORMAT, "version": VERSION, "settings": self._settings}
            replace_file(self._settings_path, dump(document, indent=1) + "\n")

    def append(self, record: Record) -> None:
        data = memoryview(f"{record.json}\n".encode())
        with self._explain_write_errors():
            while data:
                data = data[os.write(self._file.fileno(), data) :]

    def sync(self) -> None:
        with self._explain_write_errors():
            os.fsync(self._file.fileno())

    @contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write {self._path}: {error.strerror}; "
                "the rows so far are kept, and the same command resumes",
            ) from error

    def _stored_settings(self) -> dict[str, object]:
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
            case {"format": kind, "version": version, "settings": dict(settings)}:
                if (kind, version) == (_FORMAT, VERSION):
                    return settings
        raise InputError(f"{path} is no resume file of version {VERSION}; {_START_AGAIN}")


def _difference(name: str, stored: object, value: object) -> str:
    if name == "input":
        return "from another input"
    if name.endswith("_digest"):
        return f"with other settings: the {name.removesuffix('_digest').replace('_', ' ')} changed"
    if isinstance(stored, dict) and isinstance(value, dict):
        name = next(key for key in stored | value if stored.get(key, ...) != value.get(key, ...))
        old, new = (dump(side[name]) if name in side else "unset" for side in (stored, value))
    else:
        old, new = dump(stored), dump(value)
    return f"with other settings: {name} was {old[:200]}, and is now {new[:200]}"


@contextmanager
def open_output(output: FilePath, source: FilePath, *, overwrite: bool) -> Iterator[OutputFile]:
    """Open and lock the output, creating it and its folder if needed."""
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
        yield OutputFile(file, path, overwrite)
