"""The JSON form of prompts, processed inputs and sampling parameters.

`to_json`, `from_json` and `json_schema` are public. The rest is for formats that embed values.
"""

from promptwire.inputs._json._decoding import decode
from promptwire.inputs._json._document import from_json, to_json
from promptwire.inputs._json._encoding import encode
from promptwire.inputs._json._schema import json_schema
from promptwire.inputs._json._text import dump, parse

__all__ = ["decode", "dump", "encode", "from_json", "json_schema", "parse", "to_json"]
