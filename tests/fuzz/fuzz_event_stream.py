"""Fuzz the path from a server's bytes to engine outputs. Needs `pip install atheris`.

    PYTHONPATH=tests python tests/fuzz/fuzz_event_stream.py "$(mktemp -d)" -max_total_time=120

The first argument is a folder for the corpus. A finding belongs in the http engine's tests.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["promptwire.engine_bridge._engines.http"]):
    from promptwire.engine_bridge._engines.http.errors import MalformedReplyError
    from promptwire.engine_bridge._engines.http.events import EventParser
    from promptwire.engine_bridge._engines.http.replies import parse_object, required
    from promptwire.engine_bridge._engines.http.servers.vllm.replies import (
        cached_tokens,
        output_of,
        prompt_logprobs,
    )

from support.event_streams import plain_events

VOCAB_SIZE = 100
ENTRY = {"token_id": 5, "logprob": -1.5}
SEEDS = [
    {"choices": [{"token_ids": [5], "logprobs": {"top_logprobs": [{"token_id:5": -1.5}]}}]},
    {"choices": [{"token_ids": [5], "logprobs": {"content": [ENTRY | {"top_logprobs": [ENTRY]}]}}]},
    {"choices": [{"token_ids": [], "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}},
    {"prompt_logprobs": [None, {"5": {"logprob": -2}}]},
]


def parse(chunks, limit):
    """The events, and whether the limit cut them short."""
    parser, events = EventParser(limit), []
    try:
        for chunk in chunks:
            for event in parser.feed(chunk):
                events.append(event)
    except MalformedReplyError:
        return events, True
    return events, False


def read(event):
    """Any error but `MalformedReplyError` is a finding."""
    with suppress(MalformedReplyError):
        reply = parse_object(event)
        with suppress(MalformedReplyError):
            assert (cached_tokens(reply) or 0) >= 0
        with suppress(MalformedReplyError):
            rows = required(reply, "prompt_logprobs", list)
            chosen, top = prompt_logprobs(rows, [4, 5], 1, VOCAB_SIZE)
            assert len(chosen) == len(top) == 2
        for choice in required(reply, "choices", list):
            output = output_of(choice, 1, VOCAB_SIZE)
            assert all(type(token) is int and 0 <= token < VOCAB_SIZE for token in output.token_ids)
            assert len(output.logprobs) == len(output.top_logprobs) == len(output.token_ids)


def check(data):
    """The first two bytes choose the chunks' size and the limit."""
    if len(data) < 2:
        return
    size, limit, stream = 1 + data[0] % 64, 4 * data[1], data[2:]
    events, cut = parse([stream], limit)
    assert (events, cut) == parse(
        [stream[i : i + size] for i in range(0, len(stream), size)], limit
    )
    expected = plain_events(stream)
    assert events == (expected[: len(events)] if cut else expected)
    assert all(len(event) <= limit for event in events)
    for event in expected:
        read(event)


if __name__ == "__main__":
    for number, seed in enumerate(SEEDS):
        event = f": ping\r\ndata: {json.dumps(seed)}\n\n".encode()
        (Path(sys.argv[1]) / f"seed-{number}").write_bytes(b"\x10\xff" + event)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
