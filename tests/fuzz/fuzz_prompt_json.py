"""Fuzz the reader of the JSON form. Needs `pip install atheris`.

    python tests/fuzz/fuzz_prompt_json.py "$(mktemp -d)" -max_total_time=120

The first argument is a folder for the corpus. A finding belongs in tests/inputs/json.
"""

import base64
import json
import re
import sys
from pathlib import Path

import atheris
import PIL.Image  # noqa: F401
import safetensors.numpy
import safetensors.torch  # noqa: F401

with atheris.instrument_imports(include=["promptwire.inputs"]):
    from promptwire.inputs import InputError, Limits
    from promptwire.inputs._json import from_json, to_json

SEEDS = Path(__file__).parents[1] / "data" / "json" / "values-v1.jsonl"
LIMITS = Limits(max_image_pixels=10**5, max_token_ids=10**5)
BASE64 = re.compile(rb'(?<="safetensors": ")[^"]*')
RAW = re.compile(rb"<<(.*?)>>", re.S)


def read(data):
    """Any bytes give an `InputError`, or a value that can be written and read again."""
    # Between << and >> the fuzzer writes a tensor's own bytes, which it could not do in base64.
    data = RAW.sub(lambda found: base64.b64encode(found[1]), data)
    try:
        value = from_json(data, limits=LIMITS)
    except InputError as error:
        str(error).encode()
        return
    text = to_json(value, limits=LIMITS)
    json.loads(text.encode())
    assert to_json(from_json(text, limits=LIMITS), limits=LIMITS) == text


if __name__ == "__main__":
    for i, line in enumerate(SEEDS.read_bytes().splitlines()):
        seed = BASE64.sub(lambda found: b"<<" + base64.b64decode(found[0]) + b">>", line)
        Path(sys.argv[1], f"seed-{i}").write_bytes(seed)
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
