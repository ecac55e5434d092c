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


def echo(request):
    return request.inputs["prompt_token_ids"]


def echo_engine():
    """Replies with the prompt, so that each result shows which row it answers."""
    return ScriptedEngine(echo, chunk_size=64)


def run_cli(*arguments):
    """The exit status of `promptwire`, run in this process."""
    from promptwire._cli import _run

    return _run([str(argument) for argument in arguments])
