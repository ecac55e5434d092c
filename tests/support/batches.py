"""Files and an engine for tests of batch runs."""

import json

from promptwire.testing import ScriptedEngine


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def numbered(count):
    return [{"id": i, "prompt": f"row {i}"} for i in range(count)]


def assert_runs_a_file(bridge, folder):
    """A bridge on SmolLM2 answers the good lines of a file, around a bad one."""
    from promptwire import SamplingParams
    from promptwire.batch import run_batch

    rows = ["The capital of France is", {"prompt_token_ids": [10**6]}, "The capital of Spain is"]
    source, output = write_lines(folder / "in.jsonl", rows), folder / "out.jsonl"
    run_batch(bridge, source, output, SamplingParams(temperature=0, max_tokens=1), progress=False)
    france, bad, spain = read_lines(output)
    assert (france["text"], spain["text"]) == (" Paris", " Madrid")
    assert bad["error"]["type"] == "InputError"


def echo(request):
    return request.inputs["prompt_token_ids"]


def echo_engine():
    """Replies with the prompt, so that each result shows which row it answers."""
    return ScriptedEngine(echo, chunk_size=64)


def run_cli(*arguments):
    """The exit status of `promptwire`, run in this process."""
    from promptwire._cli import _run

    return _run([str(argument) for argument in arguments])
