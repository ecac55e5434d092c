"""Whatever stops a run, the same call finishes it, with no row lost or doubled."""

import asyncio
import errno
import json
import os
import shutil
import signal
import threading
import warnings
from pathlib import Path

import pytest

from promptwire import (
    AsyncBridge,
    EngineError,
    InputError,
    InputPreprocessor,
    SamplingParams,
    UnsupportedError,
)
from promptwire.batch import _output, run_batch_async
from promptwire.batch._identity import identity
from promptwire.inputs._system import try_lock
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.batches import echo, echo_engine, numbered, read_lines, write_lines
from support.models import GPT2, SMOLLM

DATA = Path(__file__).parents[2] / "data" / "batch"
ROWS = 12


@pytest.fixture(autouse=True)
def rows(source):
    write_lines(source, numbered(ROWS))


def assert_whole(output):
    records = read_lines(output)
    assert [(row["id"], row["text"]) for row in records] == [(i, f"row {i}") for i in range(ROWS)]


def failing_at(pre, text, reply):
    def answer(request):
        return reply() if pre.decode(echo(request)) == text else echo(request)

    return ScriptedEngine(answer)


def test_an_engine_failure_leaves_the_run_resumable(run, pre, output):
    with pytest.raises(EngineError, match="failed at line 6: out of memory"):
        run(engine=failing_at(pre, "row 5", lambda: EngineError("out of memory")))
    assert [row["text"] for row in read_lines(output)] == [f"row {i}" for i in range(5)]
    engine = echo_engine()
    summary = run(engine=engine)
    assert_whole(output)
    assert (summary.rows, summary.resumed, len(engine.requests)) == (ROWS, 5, ROWS - 5)


def test_a_line_that_always_fails_the_engine_can_be_skipped(run, pre, output):
    with pytest.raises(EngineError):
        run(engine=failing_at(pre, "row 5", lambda: EngineError("no")))
    summary = run(engine=failing_at(pre, "row 5", lambda: EngineError("no")), skip_lines=[6])
    assert (summary.rows, [error.line for error in summary.errors]) == (ROWS, [6])
    assert read_lines(output)[5]["id"] == 5


def test_a_missing_library_stops_the_run_and_blames_no_line(run, pre, output):
    error = UnsupportedError("needs soundfile")
    error.__cause__ = ModuleNotFoundError()
    with pytest.raises(UnsupportedError, match="needs soundfile"):
        run(engine=failing_at(pre, "row 2", lambda: error))
    assert len(read_lines(output)) == 2


@pytest.mark.parametrize("room", [0, 1, 200, 700])
def test_a_full_disk_leaves_the_run_resumable(run, output, monkeypatch, room):
    write = os.write

    def filling(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), output.stat()):
            return write(descriptor, data)
        if (left := room - output.stat().st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:left])

    with monkeypatch.context() as patch, pytest.raises(OSError, match="out.jsonl: No space left"):
        patch.setattr(_output.os, "write", filling)
        run()
    assert output.stat().st_size == room
    run()
    assert_whole(output)


def test_a_cut_at_any_offset_resumes_to_the_same_bytes(run, source, output):
    write_lines(source, ["東京", {"prompt": 1}, "b"])
    run()
    whole = output.read_bytes()
    ends = [i for i, byte in enumerate(whole) if byte == 10]
    for cut in [whole.index("東".encode()) + 1, *ends, *(end + 1 for end in ends)]:
        for zeros in (b"", b"\0" * 9 + b'"}\n'):
            output.write_bytes(whole[:cut] + zeros)
            assert run().failed == 1
            assert output.read_bytes() == whole


def test_ctrl_c_frees_the_output_for_the_next_run(run, pre, output):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return ScriptedReply("never", stall_after=0)

    engine = failing_at(pre, "row 3", interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(engine=engine, concurrency=1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not engine.active
    run()
    assert_whole(output)


def test_other_input_is_refused_until_overwrite(run, source, output):
    run()
    before = output.read_bytes()
    write_lines(source, [*numbered(ROWS - 1), "changed"])
    with pytest.raises(InputError, match="from another input"):
        run()
    assert output.read_bytes() == before
    assert run(overwrite=True).resumed == 0
    assert [row["text"] for row in read_lines(output)][-2:] == [f"row {ROWS - 2}", "changed"]
    assert run().resumed == ROWS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": SamplingParams(temperature=0)}, "temperature was unset, and is now 0.0"),
        ({"truncate": "left"}, "truncate was null"),
        ({"dtype": "float16"}, "dtype was"),
        ({"model": GPT2}, "model was"),
    ],
)
def test_other_settings_are_refused_by_name(run, output, change, message):
    run()
    before = output.read_bytes()
    with pytest.raises(InputError, match=message):
        run(**change)
    assert output.read_bytes() == before


def test_another_chat_template_is_refused(run):
    run()
    with pytest.raises(InputError, match="the chat template changed"):
        run(model=InputPreprocessor.from_pretrained(SMOLLM, chat_template="{{ messages }}"))


def test_new_weights_in_the_same_folder_are_refused(run, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    model = InputPreprocessor.from_pretrained(folder)
    run(model=model)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"next")
    with pytest.raises(InputError, match="the weights changed"):
        run(model=model)


def test_secrets_and_capacity_options_are_no_part_of_the_settings(pre, monkeypatch):
    monkeypatch.setattr(AsyncBridge, "capabilities", echo_engine().capabilities)

    def settings(engine, **options):
        return identity(AsyncBridge(pre, engine=engine, engine_options=options))

    assert "secret" not in json.dumps(settings("http://u:secret@127.0.0.1:1", api_key="secret"))
    assert settings("vllm", max_num_seqs=1, hf_token="secret") == settings("vllm")
    assert settings("vllm", quantization="fp8") != settings("vllm", quantization="awq")


@pytest.mark.parametrize(
    "edit",
    [lambda rows: rows[1:], lambda rows: rows + rows[-1:], lambda rows: [b"[]\n", *rows[1:]]],
    ids=["removed", "doubled", "replaced"],
)
def test_an_edited_output_is_refused_and_kept(run, output, edit):
    run()
    edited = b"".join(edit(output.read_bytes().splitlines(keepends=True)))
    output.write_bytes(edited)
    with pytest.raises(InputError, match="was edited"):
        run()
    assert output.read_bytes() == edited


def test_a_file_that_no_run_wrote_is_never_overwritten_unasked(run, output):
    output.write_text("notes")
    with pytest.raises(InputError, match="has no out.jsonl.resume.json"):
        run()
    assert output.read_text() == "notes"


def test_a_deleted_output_starts_again_with_any_settings(run, output):
    run()
    output.unlink()
    assert run(SamplingParams(top_k=2)).resumed == 0


def test_the_input_cannot_be_the_output(run, source, output):
    output.symlink_to(source)
    with pytest.raises(InputError, match="both the input and the output"):
        run(overwrite=True)
    assert read_lines(source) == numbered(ROWS)


def test_an_input_that_changes_during_the_run_stops_it(run, pre, source):
    def change():
        write_lines(source, numbered(ROWS + 1))
        return "x"

    with pytest.raises(InputError, match="changed while it was being read"):
        run(engine=failing_at(pre, "row 1", change), concurrency=1)


async def test_a_second_run_on_one_output_is_refused(pre, source, output):
    stalled = failing_at(pre, "row 4", lambda: ScriptedReply("never", stall_after=0))
    async with (
        AsyncBridge(pre, engine=stalled) as one,
        AsyncBridge(pre, engine=echo_engine()) as two,
    ):
        first = asyncio.create_task(run_batch_async(one, source, output, progress=False))
        while not stalled.requests and not first.done():
            await asyncio.sleep(0.01)
        with pytest.raises(InputError, match="another run is writing"):
            await run_batch_async(two, source, output, overwrite=True)
        first.cancel()
        await asyncio.wait([first])
        await run_batch_async(two, source, output, progress=False)
    assert_whole(output)


def test_a_forked_child_does_not_keep_the_lock(output):
    (ready, tell), (hold, release) = os.pipe(), os.pipe()
    with open(output, "ab", buffering=0) as file, warnings.catch_warnings(action="ignore"):
        assert try_lock(file)
        if (child := os.fork()) == 0:
            os.write(tell, b".")
            os.read(hold, 1)
            os._exit(0)
        os.read(ready, 1)
    try:
        with open(output, "ab", buffering=0) as file:
            assert try_lock(file)
    finally:
        os.write(release, b".")
        os.waitpid(child, 0)
        for descriptor in (ready, tell, hold, release):
            os.close(descriptor)


def test_a_run_of_version_1_still_resumes(run, source, output):
    shutil.copy(DATA / "prompts.jsonl", source)
    run()
    stored = output.with_name("out.jsonl.resume.json")
    sample = json.loads((DATA / "results-v1.jsonl.resume.json").read_text())
    # The hub's copy of the model may have moved on.
    sample["settings"]["revision"] = json.loads(stored.read_text())["settings"]["revision"]
    stored.write_text(json.dumps(sample))
    lines = (DATA / "results-v1.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:-1]))
    summary = run()
    assert (summary.resumed, summary.failed) == (len(lines) - 1, 1)
    assert output.read_bytes() == b"".join(lines)


def test_a_resume_file_of_another_version_is_refused(run, output):
    run()
    stored = output.with_name("out.jsonl.resume.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="no resume file of version 1"):
        run()
