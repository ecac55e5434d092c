"""Writing a file whole or not at all."""

import os
import uuid
from pathlib import Path


def replace_file(path: Path, text: str) -> None:
    """A crash or a full disk leaves the old file or the new one, never a part."""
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
