"""Writes the record file: JSON Lines, in which each line has only what one turn added."""

import json
import math
import os
import threading
from collections.abc import Mapping

from promptwire.engine_bridge import AsyncSession
from promptwire.inputs import EngineError, InputError, MultiModalInputs, ProcessorInputs
from promptwire.inputs._checks import CheckedChat
from promptwire.inputs._json import encode, parse
from promptwire.inputs._system import try_lock
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.server._recording.tree import Node

FORMAT = "promptwire-trajectories"
VERSION = 1
_LINE_START = f'{{"format":"{FORMAT}",'
_BLOCK_BYTES = 2**16


def is_torn(last_line: str) -> bool:
    """Whether the text after a file's last newline is a line that a crash cut short."""
    # We write no "\r", so text that has one may be whole lines that an editor saved.
    if (
        not last_line
        or "\r" in last_line
        or not _LINE_START.startswith(last_line[: len(_LINE_START)])
    ):
        return False
    try:
        parse(last_line, "the line", allow_nan=True)
    except InputError:
        return True
    return False


class RecordFile:
    """A record file that is open for appending, and locked against a second server."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._lock = threading.Lock()
        try:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
            try:
                self._prepare()
            except BaseException:
                self._file.close()
                raise
        except OSError as error:
            raise InputError(f"{self._name} cannot be recorded to: {error.strerror}") from error

    def append(self, line: Mapping[str, object]) -> None:
        """Hand a whole line to the system, which keeps it even if this process is killed."""
        # ASCII, so that a line that is cut anywhere can still be decoded.
        content = memoryview(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        with self._lock:
            end = self._file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError as error:
                self._file.truncate(end)
                raise EngineError(f"the turn could not be recorded: {error.strerror}") from error

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _prepare(self) -> None:
        """Check that the file is ours, and make it end with a whole line."""
        if not try_lock(self._file):
            raise InputError(f"another server is recording to {self._name}; name another file")
        self._file.seek(0)
        opening = self._file.read(_BLOCK_BYTES).decode("utf-8-sig", "replace").lstrip()
        if FORMAT not in opening.partition(",")[0] and not _LINE_START.startswith(opening):
            raise InputError(
                f"{self._name} exists and holds no recorded trajectories; name another file"
            )
        start = self._last_line_start()
        self._file.seek(start)
        if is_torn(last_line := self._file.readall().decode(errors="replace")):
            self._file.truncate(start)
        elif last_line:
            self._file.write(b"\n")

    def _last_line_start(self) -> int:
        end = self._file.seek(0, os.SEEK_END)
        while end:
            start = self._file.seek(max(0, end - _BLOCK_BYTES))
            if (newline := self._file.read(end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0


def turn_line(
    node: Node,
    session: AsyncSession,
    inputs: ProcessorInputs,
    chat: CheckedChat,
    preprocessor: InputPreprocessor,
) -> dict[str, object]:
    """The line for a session's last turn, which was sampled after `inputs`. This blocks."""
    turn, (example,) = session.turns[-1], session.training_examples()
    logprobs = example.logprobs[turn.reply_start :]
    line: dict[str, object] = {"format": FORMAT, "version": VERSION, "id": node.id}
    line["parent"] = None if node.parent is None else node.parent.id
    if node.parent is None:
        line |= {
            "model": preprocessor.model.name,
            "tokenizer": pipeline_of(preprocessor).tokenizer.fingerprint,
            **{key: chat.get(key) for key in ("cache_salt", "tools", "chat_template_kwargs")},
        }
    line |= {
        "messages": node.messages,
        "prompt_token_ids": example.token_ids[turn.start : turn.reply_start],
        "token_ids": example.token_ids[turn.reply_start :],
        "logprobs": [value if math.isfinite(value) else None for value in logprobs],
        "policy_versions": turn.policy_versions,
        "finish_reason": turn.finish_reason,
        "message_index": example.message_index[turn.start :],
    }
    if "mm_data" in inputs and (media := _new_media(inputs, turn.start, node.parent)):
        line["media"] = encode(media, "media", preprocessor.limits)
    return line


def _new_media(inputs: MultiModalInputs, start: int, parent: Node | None) -> dict[str, object]:
    """The media keys of processed inputs, for the items after `start`. Tensors are left out."""
    firsts = {
        modality: sum(offset < start for offset, _ in ranges)
        for modality, ranges in inputs["mm_placeholders"].items()
        if any(offset >= start for offset, _ in ranges)
    }
    if not firsts:
        return {}
    known = 0 if parent is None else parent.unexpanded_length
    return {
        "unexpanded_token_ids": inputs["unexpanded_token_ids"][known:],
        "mm_data": {name: inputs["mm_data"][name][i:] for name, i in firsts.items()},
        "mm_hashes": {name: inputs["mm_hashes"][name][i:] for name, i in firsts.items()},
        "mm_placeholders": {
            name: inputs["mm_placeholders"][name][i:] for name, i in firsts.items()
        },
        "mm_processor_kwargs": inputs.get("mm_processor_kwargs"),
    }
