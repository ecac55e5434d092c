"""What a line may hold, and the record that it gets."""

import gzip
import json
import os
import re
import threading
import tracemalloc

import pytest
import torch

from promptwire import AsyncBridge, Bridge, InputError, SamplingParams, UnsupportedError, to_json
from promptwire.batch import _input, check_batch, run_batch, run_batch_async
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.batches import echo, echo_engine, numbered, read_lines, write_lines


def test_hand_written_lines_of_every_kind_run(run, source, output, reference_tokenizer):
    chat = [{"role": "user", "content": "Hi"}]
    ids = reference_tokenizer.encode("by ids")
    rows = [
        {"prompt": "Hi", "id": 1},
        "bare text",
        ids,
        {"prompt_token_ids": ids, "id": {"$promptwire": ["any", None]}},
        {"type": "token", "prompt_token_ids": ids},
        json.loads(to_json({"prompt": "enveloped"})) | {"id": "e"},
        {"messages": chat},
        json.loads(to_json({"prompt_embeds": torch.zeros(3, 576)})),
    ]
    write_lines(source, rows)
    engine = ScriptedEngine(lambda r: echo(r) if r.inputs["type"] == "token" else "rows")
    summary = run(engine=engine)
    records = read_lines(output)
    texts = ["Hi", "bare text", "by ids", "by ids", "by ids", "enveloped"]
    assert [record["text"] for record in records[:6]] == texts
    assert [record.get("id") for record in records[:6]] == [1, None, None, rows[3]["id"], None, "e"]
    assert records[0] == {
        "version": 1,
        "line": 1,
        "id": 1,
        "text": "Hi",
        "finish_reason": "stop",
        "token_ids": [*reference_tokenizer.encode("Hi"), reference_tokenizer.eos_token_id],
        "prompt_tokens": 1,
        "generated_tokens": 2,
    }
    rendered = reference_tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    assert records[6]["prompt_tokens"] == len(rendered["input_ids"])
    assert records[6]["message"]["role"] == "assistant"
    assert (records[7]["text"], records[7]["prompt_tokens"]) == ("rows", 3)
    assert (summary.rows, summary.failed) == (8, 0)


def test_a_lines_parameters_change_single_fields_of_the_runs(run, source, output):
    own = {"n": 2, "logprobs": 1, "logit_bias": {"5": 1}}
    whole = json.loads(to_json(SamplingParams(top_k=3)))
    write_lines(source, [{"prompt": "a", "sampling_params": fields} for fields in (own, whole)])
    engine = echo_engine()
    run(SamplingParams(temperature=0.5), engine=engine, concurrency=1)
    first, _, last = (request.params for request in engine.requests)
    assert (first.temperature, dict(first.logit_bias)) == (0.5, {5: 1.0})
    assert (last.temperature, last.top_k) == (1.0, 3)
    record = read_lines(output)[0]
    assert [reply["text"] for reply in record["outputs"]] == ["a", "a"]
    assert record["top_logprobs"][0] == {str(record["token_ids"][0]): -1.0}


def test_parameters_as_a_table_writes_them_are_read(run, source):
    fields = {"max_tokens": 2.0, "temperature": None, "seed": None}
    write_lines(source, [{"prompt": "a", "messages": None, "sampling_params": fields}])
    engine = echo_engine()
    run(SamplingParams(temperature=0.5, seed=3), engine=engine)
    (params,) = (request.params for request in engine.requests)
    assert (params.max_tokens, params.temperature, params.seed) == (2, 0.5, 3)


BAD_LINES = [
    (b'{"prompt": "a",}', "not valid JSON at line 3, column 1[56]"),
    (b'{"prompt": "caf\xe9"}', "not valid UTF-8 at column 16"),
    (b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
    (b'{"promt": "a", "id": 7}', "did you mean 'prompt'"),
    (b'{"prompt": "a", "id": 7, "sampling_param": {}}', "did you mean 'sampling_params'"),
    (b'{"prompt": "a", "id": 7, "max_tokens": 3}', 'goes inside "sampling_params"'),
    (b'{"prompt": "a", "id": 7, "sampling_params": {"top_p": 2}}', "sampling_params: top_p is 2"),
    (b'{"prompt": "a", "id": 7, "sampling_params": {"extra_args": {"x": 1}}}', "extra_args"),
    (b'{"prompt": "\\ud800", "id": 7}', "lone surrogate"),
    (b'{"prompt_token_ids": [49152], "id": 7}', "ids run from 0 to 49151"),
    (b'{"id": 7}', "has no content"),
    (b"null", "must be a string, a list of ids or a dict"),
    (b"[" * 5000, "nested deeper"),
    (json.dumps([1] * 9000).encode(), "9,?000 tokens"),
]


@pytest.mark.parametrize(("line", "message"), BAD_LINES, ids=[row[1] for row in BAD_LINES])
def test_a_bad_line_gets_an_error_record_and_the_others_run(run, source, output, line, message):
    source.write_bytes(b'"before"\n\n' + line + b'\n"after"')
    summary = run()
    before, bad, after = read_lines(output)
    assert (before["text"], after["text"], after["line"]) == ("before", "after", 4)
    assert (bad["line"], bad.get("id")) == (3, 7 if b'"id"' in line else None)
    assert summary.errors == ((3, bad["error"]["message"]),)
    assert re.search(message, bad["error"]["message"])


def test_a_line_past_the_limit_spoils_only_itself(run, source, output, monkeypatch):
    monkeypatch.setattr(_input, "MAX_LINE_CHARS", 50)
    monkeypatch.setattr(_input, "_PIECE_CHARS", 8)
    write_lines(source, ["a line of some length", "x" * 100, "after"])
    assert [error.line for error in run().errors] == [2]
    assert [row.get("text") for row in read_lines(output)] == [
        "a line of some length",
        None,
        "after",
    ]


TEXT = '"café\u2028x"\n{"prompt": "東京"}\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\t\n\ufeff").encode(),
        TEXT.rstrip().encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "utf-16", "cr", "joined", "no last newline", "gzip"],
)
def test_files_as_other_tools_save_them_read_like_clean_ones(run, source, output, data):
    source.write_bytes(data)
    run()
    assert [row["text"] for row in read_lines(output)] == ["café\u2028x", "東京"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(numbered(2), indent=1).encode(), "one JSON value over several lines"),
        (gzip.compress(TEXT.encode())[:-9], "damaged or cut short"),
        (TEXT.encode("utf-16")[:-1], "damaged or cut short"),
    ],
    ids=["pretty", "gzip", "utf-16"],
)
def test_a_file_that_is_no_json_lines_is_refused_whole(run, source, output, data, message):
    source.write_bytes(data)
    with pytest.raises(InputError, match=message):
        run()
    assert not output.exists()


def test_a_pipe_can_be_the_input(run, source, output):
    os.mkfifo(source)
    threading.Thread(target=write_lines, args=(source, ["a", "b"]), daemon=True).start()
    run()
    assert [row["text"] for row in read_lines(output)] == ["a", "b"]


def test_an_empty_input_gives_an_empty_output(run, source, output):
    source.write_text("\n")
    assert (run().rows, output.read_bytes()) == (0, b"")


def test_results_keep_the_input_order_and_the_concurrency_holds(run, source, output):
    write_lines(source, numbered(30))
    peak = []

    def reply(request):
        peak.append(len(engine.active))
        return ScriptedReply(echo(request), delay=0.05 if len(peak) % 7 == 1 else 0)

    engine = ScriptedEngine(reply, chunk_size=64)
    run(engine=engine, concurrency=4)
    assert [row["text"] for row in read_lines(output)] == [f"row {i}" for i in range(30)]
    assert 1 < max(peak) <= 4


def test_memory_does_not_grow_with_the_file(pre, source, output):
    def peak(count):
        write_lines(source, [{"prompt": "a", "id": "x" * 100_000}] * count)
        with Bridge(pre, engine=echo_engine()) as bridge:
            tracemalloc.start()
            try:
                for overwrite in (True, False):
                    run_batch(bridge, source, output, concurrency=1, overwrite=overwrite)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    # The longer file has 8 MB more.
    assert peak(100) < peak(20) + 3_000_000


@pytest.mark.parametrize(
    ("params", "error"),
    [
        (SamplingParams(extra_args={"x": 1}), UnsupportedError),
        (SamplingParams(stop_token_ids=[10**6]), InputError),
    ],
)
def test_parameters_that_fail_every_line_are_one_error(run, source, output, params, error):
    write_lines(source, numbered(3))
    with pytest.raises(error):
        run(params)
    assert not output.read_bytes()


@pytest.mark.parametrize("option", [{"truncate": "middle"}, {"max_length": 0}])
async def test_a_wrong_option_is_refused_before_the_engine_starts(pre, source, output, option):
    write_lines(source, numbered(1))
    with pytest.raises(InputError, match=next(iter(option))):
        await run_batch_async(AsyncBridge(pre, engine=echo_engine()), source, output, **option)
    assert not output.exists()


def test_truncation_is_applied_and_recorded(run, source, output):
    write_lines(source, ["one two three four"])
    run(max_length=2, truncate="left")
    (record,) = read_lines(output)
    assert (record["text"], record["truncated_tokens"]) == (" three four", 2)


def test_the_progress_bar_counts_rows(run, source, capsys):
    write_lines(source, numbered(3))
    run(progress=True)
    assert "3/3" in capsys.readouterr().err


async def test_an_async_bridge_runs_with_its_own_default_parameters(pre, source, output):
    write_lines(source, ["one two three"])
    params = SamplingParams(max_tokens=1)
    async with AsyncBridge(pre, engine=echo_engine(), sampling_params=params) as bridge:
        await run_batch_async(bridge, source, output, progress=False)
    assert read_lines(output)[0]["text"] == "one"


def test_a_check_counts_tokens_and_reports_every_bad_line(pre, source, reference_tokenizer):
    texts = ["Hi", "The capital of France is"]
    full = {"prompt_token_ids": [1] * 8192}
    write_lines(source, [*texts, full, *[{"prompt": 1}] * 101])
    errors = []
    params = SamplingParams(extra_args={"num_beams": 2})
    summary = check_batch(pre, source, params, progress=False, on_error=errors.append)
    lengths = [len(reference_tokenizer.encode(text)) for text in texts]
    assert (summary.prompt_tokens, summary.longest_prompt) == (sum(lengths), max(lengths))
    assert (summary.rows, summary.failed, len(summary.errors)) == (104, 102, 100)
    assert [error.line for error in errors] == list(range(3, 105))
    assert "the reply needs at least 1 more" in errors[0].message
