"""Parses a TGI request, and makes every check that needs no model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from promptwire.inputs import MAX_SEED, InputError, StructuredOutputs
from promptwire.inputs._values import (
    check_bool,
    check_float,
    check_int,
    check_keys,
    check_list,
    check_mapping,
    check_name,
    describe,
)
from promptwire.server import RequestLimits, read_schema

_T = TypeVar("_T")
_MAX_INT32 = 2**31 - 1


class Parameters:
    """A request's checked parameters. `None` means that the request left one out."""

    def __init__(self, fields: Mapping[str, object], limits: RequestLimits) -> None:
        def read(name: str, check: Callable[..., _T], *bounds: float, **options: bool) -> _T | None:
            value = fields.get(name)
            return None if value is None else check(value, name, *bounds, **options)

        self.adapter_id = read("adapter_id", check_name)
        self.best_of = read("best_of", check_int, 1, limits.max_best_of) or 1
        self.decoder_input_details = bool(read("decoder_input_details", check_bool))
        self.details = bool(read("details", check_bool)) or self.decoder_input_details
        self.do_sample = read("do_sample", check_bool)
        self.frequency_penalty = read("frequency_penalty", check_float, -2, 2)
        self.grammar = read("grammar", _grammar)
        self.max_new_tokens = read("max_new_tokens", check_int, 1, _MAX_INT32)
        self.repetition_penalty = read("repetition_penalty", check_float, 0, above=True)
        self.return_full_text = bool(read("return_full_text", check_bool))
        self.seed = read("seed", check_int, 0, MAX_SEED)
        self.stop = read("stop", _stop, limits.max_stop_sequences) or ()
        self.temperature = read("temperature", _temperature)
        self.top_k = read("top_k", check_int, 1, _MAX_INT32)
        self.top_n_tokens = read("top_n_tokens", check_int, 0, limits.max_top_n_tokens) or 0
        self.top_p = read("top_p", check_float, 0, 1, above=True)
        self.truncate = read("truncate", check_int, 1, _MAX_INT32)
        self.typical_p = read("typical_p", check_float, 0, 1, above=True)
        self.watermark = read("watermark", check_bool)


class GenerateRequest(NamedTuple):
    """A parsed TGI request."""

    inputs: str
    parameters: Parameters
    stream: bool


def read_request(
    value: object, limits: RequestLimits, *, stream: bool | None = None
) -> GenerateRequest:
    """Parse a request. Pass `stream` if the route decides whether the reply is streamed."""
    fields = check_mapping(value, "the request")
    check_keys(fields, ("inputs", "parameters", "stream"), "the request")
    if fields.get("stream") is not None:
        asked = check_bool(fields["stream"], "stream")
        if stream not in (None, asked):
            route = "/generate_stream" if asked else "/generate"
            raise InputError(f"stream is {str(asked).lower()}, so send this to {route} or /")
        stream = asked
    given = fields.get("parameters")
    given = {} if given is None else check_mapping(given, "parameters")
    check_keys(given, PARAMETER_NAMES, noun="parameter")
    parameters = Parameters(given, limits)
    if parameters.best_of > 1 and parameters.seed is not None:
        raise InputError("seed cannot go with best_of above 1: each sequence draws its own")
    if stream and parameters.best_of > 1:
        raise InputError("best_of above 1 cannot be streamed")
    if stream and parameters.decoder_input_details:
        raise InputError("decoder_input_details cannot be streamed")
    return GenerateRequest(check_name(fields.get("inputs"), "inputs"), parameters, bool(stream))


def _temperature(value: object, path: str) -> float:
    try:
        return check_float(value, path, 0, above=True)
    except InputError as error:
        raise InputError(f"{error}; for greedy decoding, leave it out") from None


def _stop(value: object, path: str, most: int) -> tuple[str, ...]:
    stops = check_list(value, path, "strings")
    if len(stops) > most:
        raise InputError(f"{path} has {len(stops)} sequences, but may have at most {most}")
    return tuple(check_name(stop, f"{path}[{i}]") for i, stop in enumerate(stops))


def _grammar(value: object, path: str) -> StructuredOutputs:
    fields = check_mapping(value, path)
    check_keys(fields, ("type", "value"), path)
    kind, content = fields.get("type"), fields.get("value")
    if kind not in ("json", "regex", "json_schema"):
        raise InputError(f"{path}.type must be json, regex or json_schema, not {describe(kind)}")
    path += ".value"
    if kind == "regex":
        return StructuredOutputs(regex=check_name(content, path))
    if kind == "json_schema":
        named = check_mapping(content, path)
        check_keys(named, ("name", "schema"), path)
        content, path = named.get("schema"), f"{path}.schema"
    return read_schema(content, path)


PARAMETER_NAMES = tuple(vars(Parameters({}, RequestLimits())))
