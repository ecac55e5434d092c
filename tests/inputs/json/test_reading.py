"""Text that `to_json` did not write gets a value or an error that says where the fault is."""

import base64
import json
import pickle
import zlib

import numpy as np
import pytest
from safetensors.numpy import save

from promptwire.inputs import InputError, Limits
from promptwire.inputs._json import decode, from_json, parse, to_json

TAG = "$promptwire"


def b64(data):
    return base64.b64encode(data).decode()


def image(**changes):
    pixels = b64(zlib.compress(bytes(4)))
    return {TAG: "image", "mode": "L", "size": [2, 2], "pixels": pixels} | changes


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_a_bom_crlf_and_wide_encodings_read_like_clean_text(encoding):
    text = json.dumps(json.loads(to_json("café")), indent=1, ensure_ascii=False)
    assert from_json(f"\n{text}\n".replace("\n", "\r\n").encode(encoding)) == "café"
    assert from_json("\ufeff" + text) == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n "b" 2}', "line 2, column 6: expecting ':'"),
        ('{"a": {"a": "a"},\n"b": "\\"b\\":", "\\u0061": 3}', "line 2, column 16: the key 'a' app"),
        ('["NaN", NaN]', "column 9: JSON has no NaN"),
        ("[-Infinity]", "column 2: JSON has no -Infinity"),
        ("[1.5, 1e999]", "column 7: the number is too large"),
        pytest.param("9" * 5000, "the number is too large", id="long integer"),
        pytest.param("[" * 300 + "]" * 300, "column 225: nested deeper", id="deep"),
        pytest.param("[" * 10**6, "column 225: nested deeper", id="very deep"),
        ("{} {}", "column 4: extra data"),
        (" \n", "file is empty"),
        (b'"caf\xe9"', "not valid UTF-8 .byte 0xE9 at offset 4"),
        ("[]".encode("utf-16")[:-1], "not valid UTF-16 .byte 0x5D at offset 4"),
        (None, "must be a string or bytes"),
    ],
)
def test_bad_json_is_refused_with_its_position(text, message):
    with pytest.raises(InputError, match=message):
        parse(text, "file")


def test_many_brackets_that_are_not_deep_are_read():
    tree = [[{"a": "[" * 500}]] * 500
    assert parse(json.dumps(tree), "file") == tree


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "to_json did not write it"),
        ({"version": 2}, "version is int 2, but this release of promptwire reads version 1"),
        ({"version": True}, "version is bool"),
        ({"kind": "promt"}, "did you mean 'prompt'"),
        ({"kind": []}, "unknown kind"),
        ({"extra": 1}, "unknown key 'extra'"),
        ({"value": {"promt": "Hi"}}, "did you mean 'prompt'"),
    ],
)
def test_a_wrong_envelope_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        from_json(json.dumps(json.loads(to_json("Hi")) | change))


def test_another_kind_than_the_one_asked_for_is_refused():
    assert from_json(to_json("Hi"), "prompt") == "Hi"
    with pytest.raises(InputError, match="kind is 'prompt', not 'inputs'"):
        from_json(to_json("Hi"), "inputs")


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({TAG: "tupel", "items": []}, "unknown tag 'tupel' in x; did you mean 'tuple'"),
        ({TAG: []}, "must be a string"),
        ({TAG: "tuple"}, "has no 'items'"),
        ({TAG: "tuple", "items": "ab"}, "must be a list"),
        ({TAG: "dict", "items": [[[], 1]]}, "a list as its key"),
        ({TAG: "dict", "items": [[1, 1], [1, 2]]}, "repeats an earlier key"),
        ({TAG: "range", "start": 0, "stop": 1, "step": 0}, "non-zero step"),
        ({TAG: "range", "start": 0, "stop": 10**30, "step": 1}, "max_token_ids"),
        ({TAG: "range", "start": 0, "stop": -(10**9), "step": -1}, "max_token_ids"),
        ({TAG: "array", "safetensors": b64(save({"a": np.empty((2**40, 0))}))}, "max_token_ids"),
        ({TAG: "bytes", "base64": "a b"}, "not base64"),
        ({TAG: "bytes", "base64": "é"}, "not base64"),
        ({TAG: "tensor", "safetensors": b64(pickle.dumps([1]))}, "cannot be read as safetensors"),
        (image(mode="XYZ"), "pillow mode"),
        (image(size=[2, 3]), "does not hold 2x3 pixels"),
        (image(pixels=b64(zlib.compress(bytes(10**7)))), "does not hold 2x2 pixels"),
        (image(pixels=b64(b"junk")), "not zlib data"),
        (image(size=[12000, 12000]), "max_image_pixels"),
        (image(size=[0, 2**31 - 1]), "max_image_pixels"),
        (image(palette=b64(bytes(3))), "mode P or PA"),
    ],
)
def test_a_bad_tagged_object_is_refused(tree, message):
    with pytest.raises(InputError, match=message):
        decode(tree, "x")


def test_an_error_under_a_key_with_a_surrogate_can_be_printed():
    with pytest.raises(InputError) as caught:
        decode({"\ud800\x1b": {TAG: "tuple"}}, "x")
    assert str(caught.value).startswith(r"x['\ud800\x1b'] is tagged")


def test_the_callers_limits_hold():
    with pytest.raises(InputError, match="max_text_chars"):
        from_json(to_json("Hello"), limits=Limits(max_text_chars=4))
