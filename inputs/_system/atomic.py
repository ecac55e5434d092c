"""Atomic writing of a text file."""

import os
import uuid
from pathlib import Path


def replace_file(path: Path, text: str) -> None:
    """Write `text` to `path`. After a crash or on a full disk, the file is all old or all new."""
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("x", encoding="utf-8", newline="\n") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
