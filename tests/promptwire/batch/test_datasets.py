"""Datasets, Parquet files and OpenAI batch files as input."""

import datetime
import signal
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from promptwire import EngineError, InputError, SamplingParams
from promptwire.batch import check_batch
from promptwire.testing import ScriptedEngine
from support.batches import echo, read_lines, write_lines

MESSAGES = [{"role": "user", "content": "Hi"}]


def test_a_datasets_line_is_refused_until_its_column_is_named(run, source, output, pre):
    write_lines(source, [{"question": "2+2=", "answer": "4"}, {"qestion": "a"}, {"question": 3}])
    assert "--prompt-column" in run().errors[0].message
    assert check_batch(pre, source, prompt_column="question", progress=False).failed == 2
    with pytest.raises(InputError, match='prompt_column was null, and is now "question"'):
        run(prompt_column="question")
    run(prompt_column="question", overwrite=True)
    good, misspelt, number = read_lines(output)
    assert (good["text"], good["columns"]) == ("2+2=", {"answer": "4"})
    assert "did you mean 'qestion'" in misspelt["error"]["message"]
    assert "must hold a prompt, not int 3" in number["error"]["message"]


def test_a_column_of_messages_takes_its_rows_salt(run, source, reference_tokenizer):
    write_lines(source, [{"prompt": MESSAGES, "cache_salt": "s", "type": "easy", "id": 1}])
    run(engine=(engine := ScriptedEngine(echo)), prompt_column="prompt")
    ids = reference_tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert engine.requests[0].inputs == {
        "type": "token",
        "prompt_token_ids": ids,
        "cache_salt": "s",
    }


def test_parquet_gives_the_results_of_the_same_lines_and_resumes(run, source, output):
    rows = [
        {"id": 0, "prompt": "one", "sampling_params": {"seed": 1}},
        {"id": 1, "messages": MESSAGES, "sampling_params": {"max_tokens": 2}},
        *({"id": i, "prompt_token_ids": [50, i]} for i in range(2, 150)),
    ]
    write_lines(source, rows)
    run()
    expected = read_lines(output)
    parquet.write_table(pa.Table.from_struct_array(pa.array(rows)), source, row_group_size=50)

    def fails_at_100(request):
        return EngineError("gone") if echo(request) == [50, 100] else echo(request)

    with pytest.raises(EngineError, match="at line 101"):
        run(engine=ScriptedEngine(fails_at_100), overwrite=True)
    assert run().resumed == 100
    assert read_lines(output) == expected


def test_parquets_other_columns_are_copied_and_a_damaged_file_is_named(run, source, output):
    table = pa.table({"q": ["a"], "day": [datetime.date(2024, 2, 29)], "note": [None]})
    parquet.write_table(table, source)
    run(prompt_column="q")
    assert read_lines(output)[0]["columns"] == {"day": "2024-02-29", "note": None}
    source.write_bytes(source.read_bytes()[:-20])
    with pytest.raises(InputError, match="in.jsonl is damaged or cut short"):
        run(overwrite=True)


def test_an_openai_batch_file_runs_in_that_form_and_resumes(run, source, output, pre):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    def line(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **body}}

    lines = [
        line("chat", "/v1/chat/completions", messages=MESSAGES, max_tokens=1),
        line("bad", "/v1/embeddings", input="a"),
        line("long", "/v1/completions", prompt=[10**6]),
        line("text", "/v1/completions", prompt=["a", "b"]),
    ]
    write_lines(source, lines)
    assert check_batch(pre, source, progress=False).failed == 2
    with pytest.raises(EngineError, match="at line 4"):
        run(SamplingParams(), engine=ScriptedEngine(["Hello there"]), concurrency=1)
    summary = run(SamplingParams())
    assert (summary.rows, summary.resumed, summary.failed, summary.generated_tokens) == (4, 3, 2, 5)

    chat, bad, long, text = results = read_lines(output)
    assert [list(row) for row in results] == [["id", "custom_id", "response", "error"]] * 4
    assert [row["custom_id"] for row in results] == ["chat", "bad", "long", "text"]
    assert [row["response"]["status_code"] for row in results] == [200, 400, 400, 200]
    assert (
        ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content
        == "Hello"
    )
    assert [c.text for c in Completion.model_validate(text["response"]["body"]).choices] == [
        "a",
        "b",
    ]
    assert "unknown url '/v1/embeddings'" in bad["error"]["message"]
    assert "1000000" in long["response"]["body"]["error"]["message"]


def test_one_ctrl_c_ends_a_run_whose_pipe_is_still_open(output):
    command = [sys.executable, "-m", "promptwire", "batch", "-", "-o", output]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        # This is more than a pipe holds, so the command is reading once it has been written.
        process.stdin.write(b'"a"\n' * 2**16)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")
