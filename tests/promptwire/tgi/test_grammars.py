"""Whatever a request's grammar does, it fails at most that request, with status 422."""

import pytest
from fastapi.testclient import TestClient
from hypothesis import example, given

from promptwire.tgi import create_app
from support.architectures import build, open_bridge
from support.grammars import TOO_COMPLEX_LATER, chain, regexes, schemas
from support.tgi import events


@pytest.fixture(scope="module")
def client():
    with TestClient(create_app(open_bridge(build("llama")))) as client:
        yield client


def ask(client, kind, value, route="/generate"):
    parameters = {"grammar": {"type": kind, "value": value}, "max_new_tokens": 6}
    return client.post(route, json={"inputs": "Hi", "parameters": parameters})


def assert_answered_or_refused(client, kind, value):
    response = ask(client, kind, value)
    assert response.status_code in (200, 422), response.text
    assert ask(client, "regex", "ok").json() == {"generated_text": "ok"}


@pytest.mark.slow
@given(schemas)
def test_any_schema_is_answered_or_refused(client, schema):
    assert_answered_or_refused(client, "json", schema)


@pytest.mark.slow
@given(regexes)
@example("(.{0,100}[a-e]){200}")
def test_any_regex_is_answered_or_refused(client, regex):
    assert_answered_or_refused(client, "regex", regex)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", chain(2000)),
        ("json", {"type": "array", "minItems": 10**9}),
        ("regex", TOO_COMPLEX_LATER),
    ],
)
def test_a_grammar_past_a_limit_is_a_validation_error(client, kind, value):
    response = ask(client, kind, value)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")


def test_a_limit_that_is_reached_during_a_stream_ends_only_that_stream(client):
    for _ in range(2):
        *tokens, last = events(ask(client, "regex", TOO_COMPLEX_LATER, "/generate_stream"))
        assert (len(tokens), last["error_type"]) == (3, "validation")
