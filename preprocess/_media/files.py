"""Reads an encoded media file from bytes, a path, a `data:` URL, a dataset or a fetcher."""

import base64
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard
from urllib.parse import unquote_to_bytes

from promptwire.inputs import InputError, Limits
from promptwire.inputs._values import check_keys, describe

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Mapping[str, object]
Fetcher: TypeAlias = Callable[[str], bytes]

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,20})://", re.IGNORECASE)
_WHITESPACE = b" \t\r\n"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_file(value: object) -> TypeGuard[File]:
    if isinstance(value, Mapping):
        return "array" not in value and ("bytes" in value or "path" in value)
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)


@dataclass(frozen=True)
class FileReader:
    """A reader of media files that enforces `limits.max_media_bytes`."""

    limits: Limits
    fetcher: Fetcher | None

    def read(self, file: File, path: str) -> bytes:
        if isinstance(file, Mapping):
            return self.read(_stored_file(file, path), path)
        if isinstance(file, bytes | bytearray | memoryview):
            content = bytes(file)
        elif isinstance(file, str) and file[:5].lower() == "data:":
            content = self._read_data_url(file, path)
        elif isinstance(file, str) and (scheme := _SCHEME.match(file)):
            content = self._fetch(file, scheme[1].lower(), path)
        else:
            content = self._read_path(file, path)
        self._check_size(len(content), path)
        if not content:
            raise InputError(f"{path} is empty")
        return content

    def _read_path(self, file_path: str | os.PathLike[str], path: str) -> bytes:
        shown = repr(os.fspath(file_path)[:200])
        try:
            status = os.stat(file_path)
            # Reading a pipe or a device might never finish.
            if stat.S_ISREG(status.st_mode):
                self._check_size(status.st_size, path)
                with open(file_path, "rb") as stream:
                    return stream.read()
        except InputError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"{path} is the path {shown}, which cannot be read: {reason}"
            ) from error
        raise InputError(f"{path} is the path {shown}, which is not a regular file")

    def _read_data_url(self, url: str, path: str) -> bytes:
        # No encoding spends more than three characters on a byte.
        self._check_size(len(url) // 3 - 256, path)
        header, comma, body = url.partition(",")
        if not comma:
            raise InputError(f"{path} is a data: URL with no comma before its content")
        try:
            content = unquote_to_bytes(body)
            if not header.rstrip().lower().endswith(";base64"):
                return content
            content = content.translate(_URL_SAFE, _WHITESPACE).rstrip(b"=")
            return base64.b64decode(content + b"=" * (-len(content) % 4), validate=True)
        except ValueError as error:
            raise InputError(f"{path} is a data: URL with bad content: {error}") from error

    def _fetch(self, url: str, scheme: str, path: str) -> bytes:
        # Errors leave the URL out, since it may hold a password or a signature.
        if self.fetcher is None or scheme == "file":
            advice = "its path" if scheme == "file" else "its bytes, or a fetcher= that gets them"
            raise InputError(f"{path} is a URL ({scheme}), and no URL is fetched; pass {advice}")
        try:
            content: object = self.fetcher(url)
        except Exception as error:
            raise InputError(
                f"the fetcher failed on {path}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(content, bytes | bytearray | memoryview):
            raise InputError(f"the fetcher gave {describe(content)} for {path}, and not bytes")
        return bytes(content)

    def _check_size(self, size: int, path: str) -> None:
        if size > self.limits.max_media_bytes:
            raise InputError(
                f"{path} is larger than limits.max_media_bytes "
                f"({self.limits.max_media_bytes:,} bytes)"
            )


def _stored_file(record: Mapping[str, object], path: str) -> File:
    """The file in a record of the `datasets` library. Beside bytes, the path is only a name."""
    check_keys(record, ("bytes", "path"), path)
    if isinstance(content := record.get("bytes"), bytes | bytearray | memoryview):
        return content
    if content is not None:
        raise InputError(f"{path}['bytes'] must be bytes, not {describe(content)}")
    if not isinstance(name := record.get("path"), str | os.PathLike):
        raise InputError(f"{path} has no bytes, and its path is {describe(name)}")
    return name
