"""`promptwire batch` on the embedded engine."""

import shutil
import signal
import subprocess
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from support.batches import numbered, read_lines, run_cli, write_lines


def test_a_run_that_is_killed_resumes_with_no_row_lost_or_doubled(
    tiny_model, reference_tokenizer, source, output, capsys
):
    rows = 150
    write_lines(source, numbered(rows))
    arguments = ["batch", source, "-o", output, "-m", tiny_model, "-t", "0", "-n", "4"]
    slowly = [sys.executable, "-m", "promptwire", *arguments, "--concurrency", "1"]
    with subprocess.Popen(slowly, stderr=subprocess.DEVNULL) as process:
        try:
            while not output.exists() or output.read_bytes().count(b"\n") < 5:
                assert process.poll() is None
                time.sleep(0.002)
            # It is frozen first, so that it still holds the output when the second run comes.
            process.send_signal(signal.SIGSTOP)
            assert run_cli(*arguments) == 1
            assert "another run is writing" in capsys.readouterr().err
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = output.read_bytes()
    done = kept.count(b"\n")
    assert 5 <= done < rows

    assert run_cli(*arguments, "--top-k", "5") == 1
    assert "top_k was unset, and is now 5" in capsys.readouterr().err
    assert run_cli(*arguments) == 0
    assert f"({done} from an earlier run)" in capsys.readouterr().err
    assert output.read_bytes().startswith(kept)
    records = read_lines(output)
    assert [record["id"] for record in records] == list(range(rows))
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for i in (0, done - 1, done, rows - 1):
        ids = torch.tensor([reference_tokenizer.encode(f"row {i}")])
        expected = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
        assert records[i]["token_ids"] == expected.tolist()


def test_a_bad_line_fails_the_command_at_the_end_and_on_every_rerun(
    tiny_model, source, output, capsys
):
    write_lines(source, [{"\x1b[2J": 1}, "Hi"])
    fields = '{"logit_bias": {"100": 100}}'
    arguments = [
        "batch",
        source,
        "-o",
        output,
        "-m",
        tiny_model,
        "-n",
        2,
        "--sampling-params",
        fields,
    ]
    for _ in range(2):
        assert run_cli(*arguments) == 1
        errors = capsys.readouterr().err
        assert "line 1: unknown key" in errors
        assert "\x1b" not in errors
        assert errors.splitlines()[-1].startswith("error: 1 of 2 lines are bad")
    assert read_lines(output)[1]["token_ids"] == [100, 100]


def test_a_check_needs_no_weights_and_writes_nothing(tiny_model, source, output, tmp_path, capsys):
    model = shutil.copytree(
        tiny_model, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    write_lines(source, ["one two three", {"prompt": 1}, "one"])
    assert run_cli("batch", source, "-o", output, "-m", model, "--check") == 1
    said = capsys.readouterr()
    assert said.out == "3 prompts, 1 bad; 4 tokens in all, 3 in the longest\n"
    assert "line 2: prompt must be a string" in said.err
    assert not output.exists()


def test_wrong_usage_is_one_line(source, output, tmp_path, capsys):
    write_lines(source, ["Hi"])
    for arguments, message in [
        ([], "with -o"),
        (["-o", output, "--ray-actors", 2], "need --ray"),
        (["-o", output, "-t", 0, "--sampling-params", '{"temperature": 1}'], "its own flag"),
        (["-o", tmp_path], "must be a file"),
    ]:
        assert run_cli("batch", source, *arguments) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
