"""Reads a TGI request, with every check that needs no model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from promptwire.inputs import MAX_SEED, InputError, StructuredOutputs
from promptwire.inputs._json import parse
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
from promptwire.tgi._limits import RequestLimits

_T = TypeVar("_T")
_MAX_INT32 = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameters:
    """TGI's parameters. `None` stands for one that the request leaves out."""

    adapter_id: str | None
    best_of: int
    decoder_input_details: bool
    details: bool
    do_sample: bool | None
    frequency_penalty: float | None
    grammar: StructuredOutputs | None
    max_new_tokens: int | None
    repetition_penalty: float | None
    return_full_text: bool
    seed: int | None
    stop: tuple[str, ...]
    temperature: float | None
    top_k: int | None
    top_n_tokens: int
    top_p: float | None
    truncate: int | None
    typical_p: float | None
    watermark: bool | None


@dataclasses.dataclass(frozen=True)
class Request:
    inputs: str
    parameters: Parameters
    stream: bool


def read_body(body: bytes) -> Mapping[str, Any]:
    """The JSON object in a request's body."""
    return check_mapping(parse(body, "the body"), "the body")


def read_request(value: object, limits: RequestLimits, *, stream: bool | None = None) -> Request:
    """Check a request. `stream` is what its route does, where the route decides."""
    fields = check_mapping(value, "the request")
    check_keys(fields, ("inputs", "parameters", "stream"), "the request")
    if fields.get("stream") is not None:
        asked = check_bool(fields["stream"], "stream")
        if stream not in (None, asked):
            route = "/generate_stream" if asked else "/generate"
            raise InputError(f"stream is {str(asked).lower()}, so send this to {route} or /")
        stream = asked
    given = fields.get("parameters")
    parameters = _parameters({} if given is None else check_mapping(given, "parameters"), limits)
    if parameters.best_of > 1 and parameters.seed is not None:
        raise InputError("seed cannot go with best_of above 1: each sequence draws its own")
    if stream and parameters.best_of > 1:
        raise InputError("best_of above 1 cannot be streamed")
    if stream and parameters.decoder_input_details:
        raise InputError("decoder_input_details cannot be streamed")
    return Request(check_name(fields.get("inputs"), "inputs"), parameters, bool(stream))


def _parameters(fields: Mapping[str, Any], limits: RequestLimits) -> Parameters:
    check_keys(fields, Parameters.__dataclass_fields__, noun="parameter")

    def read(name: str, check: Callable[..., _T], *bounds: float, **options: bool) -> _T | None:
        value = fields.get(name)
        return None if value is None else check(value, name, *bounds, **options)

    prefill = bool(read("decoder_input_details", check_bool))
    return Parameters(
        adapter_id=read("adapter_id", check_name),
        best_of=read("best_of", check_int, 1, limits.max_best_of) or 1,
        decoder_input_details=prefill,
        details=bool(read("details", check_bool)) or prefill,
        do_sample=read("do_sample", check_bool),
        frequency_penalty=read("frequency_penalty", check_float, -2, 2),
        grammar=read("grammar", _grammar),
        max_new_tokens=read("max_new_tokens", check_int, 1, _MAX_INT32),
        repetition_penalty=read("repetition_penalty", check_float, 0, above=True),
        return_full_text=bool(read("return_full_text", check_bool)),
        seed=read("seed", check_int, 0, MAX_SEED),
        stop=read("stop", _stop, limits.max_stop_sequences) or (),
        temperature=read("temperature", _temperature),
        top_k=read("top_k", check_int, 1, _MAX_INT32),
        top_n_tokens=read("top_n_tokens", check_int, 0, limits.max_top_n_tokens) or 0,
        top_p=read("top_p", check_float, 0, 1, above=True),
        truncate=read("truncate", check_int, 1, _MAX_INT32),
        typical_p=read("typical_p", check_float, 0, 1, above=True),
        watermark=read("watermark", check_bool),
    )


def _temperature(value: object, place: str) -> float:
    try:
        return check_float(value, place, 0, above=True)
    except InputError as error:
        raise InputError(f"{error}; for greedy decoding, leave it out") from None


def _stop(value: object, place: str, most: int) -> tuple[str, ...]:
    stops = check_list(value, place, "strings")
    if len(stops) > most:
        raise InputError(f"{place} has {len(stops)} sequences, but may have at most {most}")
    return tuple(check_name(stop, f"{place}[{i}]") for i, stop in enumerate(stops))


def _grammar(value: object, place: str) -> StructuredOutputs:
    fields = check_mapping(value, place)
    check_keys(fields, ("type", "value"), place)
    kind, content = fields.get("type"), fields.get("value")
    if kind not in ("json", "regex", "json_schema"):
        raise InputError(f"{place}.type must be json, regex or json_schema, not {describe(kind)}")
    place += ".value"
    if kind == "regex":
        return StructuredOutputs(regex=check_name(content, place))
    if kind == "json_schema":
        named = check_mapping(content, place)
        check_keys(named, ("name", "schema"), place)
        content, place = named.get("schema"), f"{place}.schema"
    schema = check_mapping(parse(content, place) if isinstance(content, str) else content, place)
    try:
        form = StructuredOutputs(json=schema)
    except InputError as error:
        raise InputError(str(error).replace("structured_outputs.json", place)) from None
    _refuse_outside_references(schema, place)
    return form


def _refuse_outside_references(schema: object, place: str) -> None:
    # An engine's schema compiler might follow a reference to a file or a URL.
    nodes = [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, Mapping):
            for key in ("$ref", "$dynamicRef", "$recursiveRef"):
                if isinstance(target := node.get(key), str) and not target.startswith("#"):
                    raise InputError(
                        f"{place} has the {key} {target[:100]!r}, but may only refer to its own "
                        "parts, as in '#/$defs/Name'"
                    )
            nodes += node.values()
        elif isinstance(node, list | tuple):
            nodes += node
