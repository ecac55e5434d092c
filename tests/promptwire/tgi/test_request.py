import pytest

from promptwire import InputError
from promptwire.server._http.app import parse_body
from promptwire.tgi import RequestLimits
from promptwire.tgi._request import read_request


def grammar(kind, value):
    return {"grammar": {"type": kind, "value": value}}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_tokens": 1}, "unknown parameter 'max_tokens'; did you mean 'max_new_tokens'"),
        ({"best_of": 0}, "best_of is 0"),
        ({"best_of": 3}, "best_of is 3, but must be at most 2"),
        ({"best_of": 2, "seed": 1}, "seed cannot go with best_of"),
        ({"details": "yes"}, "details must be True or False"),
        ({"frequency_penalty": 2.5}, "frequency_penalty is 2.5"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"max_new_tokens": 1.5}, "max_new_tokens must be an integer"),
        ({"max_new_tokens": True}, "max_new_tokens must be an integer"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": 2**64}, "seed is 18446744073709551616"),
        ({"stop": "end"}, "stop must be a list"),
        ({"stop": [""]}, r"stop\[0\] must not be empty"),
        ({"stop": list("abcde")}, "stop has 5 sequences, but may have at most 4"),
        ({"temperature": 0}, "temperature is 0.0, .* for greedy decoding, leave it out"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_n_tokens": 6}, "top_n_tokens is 6, but must be at most 5"),
        ({"top_p": 1.1}, "top_p is 1.1"),
        ({"truncate": 0}, "truncate is 0"),
        ({"typical_p": 0}, "typical_p is 0"),
        (grammar("ebnf", "x"), "grammar.type must be json, regex or json_schema"),
        (grammar("regex", {}), "grammar.value must be a string"),
        (grammar("json", "{"), "grammar.value is not valid JSON"),
        (grammar("json", [1]), "grammar.value must be a dict"),
        (grammar("json_schema", {"name": "a"}), "grammar.value.schema must be a dict"),
        (grammar("json", {"items": [{"$ref": "other.json"}]}), "only refer to its own parts"),
    ],
)
def test_a_wrong_parameter_is_refused_by_name(parameters, message):
    with pytest.raises(InputError, match=message):
        read_request({"inputs": "Hi", "parameters": parameters}, RequestLimits())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "the body is empty"),
        (b'{"inputs": "Hi",}', "not valid JSON at line 1"),
        (b'["Hi"]', "the body must be a dict"),
        (b"{}", "inputs must be a string, not None"),
        (b'{"inputs": ""}', "inputs must not be empty"),
        (b'{"inputs": [1, 2]}', "inputs must be a string"),
        (b'{"inputs": {"prompt": "Hi", "multi_modal_data": {}}}', "inputs must be a string"),
        (b'{"inputs": "\\ud800"}', "lone surrogate"),
        (b'{"inputs": "\xe9"}', "not valid UTF-8"),
        (b'{"inputs": "a", "inputs": "b"}', "appears twice"),
        (b'{"inputs": "Hi", "paramters": {}}', "did you mean 'parameters'"),
        (b'{"inputs": "Hi", "parameters": {"top_p": NaN}}', "JSON has no NaN"),
        (b'{"inputs": "Hi", "stream": true, "parameters": {"best_of": 2}}', "cannot be streamed"),
        (
            b'{"inputs": "Hi", "stream": true, "parameters": {"decoder_input_details": true}}',
            "cannot be streamed",
        ),
        pytest.param(b'{"inputs": ' + b"[" * 100_000, "nested deeper", id="deep"),
    ],
)
def test_a_wrong_body_is_refused_with_the_cause(body, message):
    with pytest.raises(InputError, match=message):
        read_request(parse_body(body), RequestLimits())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_windows_file_reads_like_a_clean_one(encoding):
    assert parse_body('\r\n{"inputs":\r\n "Zoë"}\r\n'.encode(encoding)) == {"inputs": "Zoë"}


def test_each_spelling_of_a_schema_gives_the_same_form():
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}}}
    text = '{"$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}}}'
    for parameters in (
        grammar("json", schema),
        grammar("json", text),
        grammar("json_schema", {"name": "a", "schema": schema}),
    ):
        request = read_request({"inputs": "Hi", "parameters": parameters}, RequestLimits())
        assert request.parameters.grammar.json == text
