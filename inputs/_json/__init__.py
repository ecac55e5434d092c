"""The JSON form of prompts, processed inputs and sampling parameters; the only JSON reader."""

from promptwire.inputs._json.decoding import decode, params_from_fields
from promptwire.inputs._json.document import from_json, is_envelope, open_envelope, to_json
from promptwire.inputs._json.encoding import encode, encode_params
from promptwire.inputs._json.schema import json_schema
from promptwire.inputs._json.tags import TAG
from promptwire.inputs._values import decode_text, dump, parse

__all__ = [
    "TAG",
    "decode",
    "decode_text",
    "dump",
    "encode",
    "encode_params",
    "from_json",
    "is_envelope",
    "json_schema",
    "open_envelope",
    "params_from_fields",
    "parse",
    "to_json",
]
