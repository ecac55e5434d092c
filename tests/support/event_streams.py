"""A plain reference for the event-stream parser, for its property test and its fuzzer."""

from promptwire.engine_bridge._engines.http.events import EventParser


def events_of(chunks, limit=2**20):
    parser = EventParser(limit)
    return [event for chunk in chunks for event in parser.feed(chunk)]


def plain_events(stream):
    """The events of a whole stream that have any data, by the HTML standard's steps."""
    text = stream.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    events, data = [], []
    for line in text.split(b"\n")[:-1]:
        if not line:
            events.append(b"\n".join(data))
            data = []
        elif line == b"data" or line.startswith(b"data:"):
            data.append(line[6:] if line.startswith(b"data: ") else line[5:])
    return [event for event in events if event]
