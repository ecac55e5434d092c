"""The JSON Schema of the JSON form. Each object's keys come from the Python type itself."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, get_args

from typing_extensions import is_typeddict

from promptwire.inputs import _processed, _prompts
from promptwire.inputs._checks import MODALITIES
from promptwire.inputs._json.document import FORMAT, VERSION, Kind
from promptwire.inputs._json.tags import MEMBERS, NON_FINITE, TAG
from promptwire.inputs._sampling import MAX_N, MAX_SEED

_Schema: TypeAlias = Mapping[str, object]


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema (draft 2020-12) of what `to_json` writes.

    Returns:
        A new dict. Its `#/$defs/prompt`, `#/$defs/inputs` and `#/$defs/sampling_params` describe
        the values without their envelope.
    """
    envelope: dict[str, _Schema] = {
        "format": {"const": FORMAT},
        "version": {"const": VERSION},
        "kind": {"enum": list(get_args(Kind))},
        "value": {},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"promptwire JSON form, version {VERSION}",
        **_object(envelope, envelope),
        "oneOf": [
            {"properties": {"kind": {"const": kind}, "value": _ref(kind)}}
            for kind in get_args(Kind)
        ],
        "$defs": _values() | _prompt_kinds() | _input_kinds() | {"sampling_params": _params()},
    }


def _ref(name: str) -> _Schema:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*options: _Schema) -> _Schema:
    return {"anyOf": list(options)}


def _nullable(schema: _Schema) -> _Schema:
    return _any_of(schema, {"type": "null"})


def _object(members: Mapping[str, _Schema], required: Iterable[str] = ()) -> _Schema:
    return {
        "type": "object",
        "properties": dict(members),
        "required": sorted(required),
        "additionalProperties": False,
    }


def _number(kind: str = "integer", **bounds: float) -> _Schema:
    return {"type": kind, **bounds}


def _flag() -> _Schema:
    return {"type": "boolean"}


def _name() -> _Schema:
    return {"type": "string", "minLength": 1}


def _sequence(item: _Schema) -> _Schema:
    items = {"type": "array", "items": item}
    return _any_of(items, _object({TAG: {"const": "tuple"}, "items": items}, (TAG, "items")))


def _by_modality(item: _Schema) -> _Schema:
    return _object(dict.fromkeys(MODALITIES, item))


def _ids(minimum: int = 0) -> _Schema:
    item = _any_of(_number(minimum=minimum), _ref("tagged_scalar"))
    return _any_of(
        _sequence(item), *(_ref(f"tagged_{tag}") for tag in ("range", "array", "tensor"))
    )


def _values() -> dict[str, _Schema]:
    binary = {"type": "string", "contentEncoding": "base64"}
    values = {"type": "array", "items": _ref("value")}
    two = {"minItems": 2, "maxItems": 2}
    members: dict[str, _Schema] = {
        **dict.fromkeys(("start", "stop", "step"), _number()),
        **dict.fromkeys(("base64", "safetensors", "pixels", "palette"), binary),
        **dict.fromkeys(("offset", "length"), _number(minimum=0)),
        "items": values,
        "value": {"enum": list(NON_FINITE)},
        "path": {"type": "string"},
        "mode": _name(),
        "size": {"type": "array", "items": _number(minimum=0), **two},
        "palette_mode": {"enum": ["RGB", "RGBA"]},
        "info": _ref("mapping"),
        "fields": _ref("sampling_params"),
    }
    tagged = {}
    for tag, (required, optional) in MEMBERS.items():
        own = {TAG: {"const": tag}, **{name: members[name] for name in required + optional}}
        if tag == "dict":
            own["items"] = {"type": "array", "items": {**values, **two}}
        tagged[f"tagged_{tag}"] = _object(own, (TAG, *required))
    plain = {"type": "object", "not": {"required": [TAG]}, "additionalProperties": _ref("value")}
    return tagged | {
        "mapping": _any_of(plain, _ref("tagged_dict")),
        # Conditions, unlike `anyOf`, let a validator walk each nested value once.
        "value": {
            "if": {"type": "object", "required": [TAG]},
            "then": {
                "properties": {TAG: {"enum": list(MEMBERS)}},
                "allOf": [
                    {"if": {"properties": {TAG: {"const": tag}}}, "then": _ref(f"tagged_{tag}")}
                    for tag in MEMBERS
                ],
            },
            "else": {"items": _ref("value"), "additionalProperties": _ref("value")},
        },
        "token_ids": _ids(),
        "embeddings": _any_of(_ref("tagged_tensor"), _ref("tagged_array")),
    }


def _typed_dict(cls: type, members: Mapping[str, _Schema], nulls: Iterable[str] = ()) -> _Schema:
    """The schema of a TypedDict. A key of `nulls` that the class lacks may be given as null."""
    required = vars(cls)["__required_keys__"]
    properties: dict[str, _Schema] = {key: {"type": "null"} for key in sorted(nulls)}
    for key in cls.__annotations__:
        properties[key] = members[key] if key in required else _nullable(members[key])
    return _object(properties, required)


def _prompt_kinds() -> dict[str, _Schema]:
    side = _any_of({"type": "string"}, _ref("token_ids"), _ref("TextPrompt"), _ref("TokensPrompt"))
    message = {"allOf": [_ref("mapping"), _any_of({"required": ["role"]}, {"required": [TAG]})]}
    members: dict[str, _Schema] = {
        **dict.fromkeys(("prompt_token_ids", "token_type_ids"), _ref("token_ids")),
        **dict.fromkeys(("encoder_prompt", "decoder_prompt"), side),
        **dict.fromkeys(("mm_processor_kwargs", "chat_template_kwargs"), _ref("mapping")),
        **dict.fromkeys(("add_generation_prompt", "trust_content"), _flag()),
        **dict.fromkeys(("cache_salt", "data_format"), _name()),
        "prompt": {"type": "string"},
        "prompt_embeds": _ref("embeddings"),
        "data": _ref("value"),
        "messages": _sequence(message),
        "tools": _sequence(_ref("mapping")),
        "tool_choice": _any_of({"enum": ["auto", "none", "required"]}, _ref("mapping")),
        "prompt_is_token_ids": _any_of(
            _sequence(_any_of(_flag(), _ref("tagged_scalar"))), _ref("embeddings")
        ),
        "media_io_kwargs": _by_modality(_nullable(_ref("mapping"))),
        "multi_modal_data": _by_modality(_ref("value")),
        "multi_modal_uuids": _by_modality(
            _nullable(_any_of(_name(), _sequence(_nullable(_name()))))
        ),
    }
    classes = filter(is_typeddict, get_args(_prompts.Prompt))
    # A key that is null counts as absent, even where it belongs to another kind.
    kinds = {cls.__name__: _typed_dict(cls, members, nulls=members) for cls in classes}
    return kinds | {"prompt": _any_of({"type": "string"}, _ref("token_ids"), *map(_ref, kinds))}


def _input_kinds() -> dict[str, _Schema]:
    id_keys = ("prompt_token_ids", "token_type_ids", "unexpanded_token_ids")
    members: dict[str, _Schema] = {
        **dict.fromkeys((*id_keys, "encoder_prompt_token_ids"), _ref("token_ids")),
        **dict.fromkeys(("mm_kwargs", "mm_processor_kwargs"), _ref("mapping")),
        "cache_salt": _name(),
        "truncated_tokens": _number(minimum=0),
        "prompt_embeds": _ref("embeddings"),
        "mm_data": _by_modality(_sequence(_ref("value"))),
        "mm_hashes": _by_modality(_sequence(_name())),
        "mm_placeholders": _by_modality(
            _sequence(_any_of(_ref("tagged_placeholder"), _ref("token_ids")))
        ),
        "encoder": _any_of(_ref("TokenInputs"), _ref("MultiModalEncDecInputs")),
        "decoder": _any_of(_ref("TokenInputs"), _ref("MultiModalInputs")),
    }
    changes: dict[type, dict[str, _Schema]] = {
        _processed.TokenInputs: {"type": {"const": "token"}},
        _processed.EmbedsInputs: {
            "type": {"const": "embeds"},
            "prompt_token_ids": _ids(_processed.EMBEDDING_ID),
        },
        _processed.MultiModalInputs: {"type": {"const": "multimodal"}},
        _processed.MultiModalEncDecInputs: {"type": {"const": "multimodal"}},
        _processed.EncoderDecoderInputs: {},
    }
    kinds = {cls.__name__: _typed_dict(cls, members | own) for cls, own in changes.items()}
    whole = [_ref(name) for name in kinds if name != "MultiModalEncDecInputs"]
    return kinds | {"inputs": _any_of(*whole)}


def _params() -> _Schema:
    count = _number(minimum=0)
    names = _sequence(_name())
    forms = {
        "json": _any_of({"type": "string"}, _ref("mapping")),
        "regex": _name(),
        "choice": names,
    }
    flags = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens")
    penalties = ("presence_penalty", "frequency_penalty")
    biases = {
        "type": "object",
        "propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"},
        "additionalProperties": _number("number", minimum=-100, maximum=100),
    }
    return _object(
        {
            **dict.fromkeys(("max_tokens", "logprobs", "prompt_logprobs"), _nullable(count)),
            **dict.fromkeys(flags, _flag()),
            **dict.fromkeys(penalties, _number("number", minimum=-2, maximum=2)),
            "n": _number(minimum=1, maximum=MAX_N),
            "min_tokens": count,
            "temperature": _number("number", minimum=0),
            "top_p": _number("number", exclusiveMinimum=0, maximum=1),
            "top_k": _nullable(_number(minimum=-1)),
            "min_p": _number("number", minimum=0, maximum=1),
            "seed": _nullable(_number(minimum=-(2**63), maximum=MAX_SEED)),
            "repetition_penalty": _number("number", exclusiveMinimum=0),
            "stop": _nullable(_any_of(_name(), names)),
            "stop_token_ids": _nullable(_ref("token_ids")),
            "logit_bias": _nullable(biases),
            "bad_words": _nullable(names),
            "allowed_token_ids": _nullable(
                {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}
            ),
            "structured_outputs": _nullable(
                _object({name: _nullable(form) for name, form in forms.items()})
            ),
            "lora_adapter": _nullable(_name()),
            "extra_args": _nullable(_ref("mapping")),
        }
    )
