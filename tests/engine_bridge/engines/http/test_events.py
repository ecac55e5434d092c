"""The event-stream parser, against the rules of the HTML standard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptwire.engine_bridge._engines.http.errors import MalformedReplyError
from promptwire.engine_bridge._engines.http.events import EventParser
from support.event_streams import events_of, plain_events


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\n\ndata:b\n\n", [b"a", b"b"]),
        (b"data: a\r\n\r\ndata: b\r\r", [b"a", b"b"]),
        (b"\xef\xbb\xbfdata: a\n\n\n\n", [b"a"]),
        (b"data: a\ndata\ndata:  b\n\n", [b"a\n\n b"]),
        (b": ping\n\nevent: x\nid: 1\nretry: 5\ndata: a: b\n\n", [b"a: b"]),
        (b"data: a\n\ndata: unfinished\n", [b"a"]),
        ("data: a\u2028b\x85c\x0cd\n\n".encode(), ["a\u2028b\x85c\x0cd".encode()]),
    ],
)
def test_events_are_read_whole_and_byte_by_byte(stream, events):
    assert events_of([stream]) == events
    assert events_of([bytes([byte]) for byte in stream]) == events


PIECES = [b"data:", b"data", b" ", b"x", b":", b"\n", b"\r", b"\r\n", b"\xef\xbb\xbf", b"\xff"]


@given(st.lists(st.lists(st.sampled_from(PIECES)).map(b"".join)))
def test_any_chunking_gives_the_events_of_the_whole(chunks):
    assert events_of(chunks) == plain_events(b"".join(chunks))


@pytest.mark.parametrize("stream", [b"data: " + b"x" * 100, b"data: x\n" * 100, b":" * 101])
def test_an_event_past_the_limit_is_refused_after_the_ones_before_it(stream):
    events = EventParser(100).feed(b"data: fine\n\n" + stream)
    assert next(events) == b"fine"
    with pytest.raises(MalformedReplyError, match="larger than 100 bytes"):
        next(events)


def test_the_limit_is_for_each_event():
    assert events_of([b"data: xx\n\n: ping\n" * 1000], limit=10) == [b"xx"] * 1000
