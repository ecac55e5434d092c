"""Whatever `to_json` writes comes back as it was, and follows the schema."""

import base64
import http
import io
import json
import math
from pathlib import Path

import jsonschema
import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from promptwire.inputs import InputError, PlaceholderRange, SamplingParams
from promptwire.inputs._json import from_json, json_schema, to_json

SAMPLE = Path(__file__).parents[2] / "data" / "json" / "values-v1.jsonl"
VALIDATOR = jsonschema.Draft202012Validator(json_schema())
TAG = "$promptwire"


def assert_same(left, right):
    if isinstance(left, PIL.Image.Image):
        assert (left.mode, left.size, left.tobytes()) == (right.mode, right.size, right.tobytes())
        assert left.getpalette("RGBA") == right.getpalette("RGBA")
        return
    assert type(left) is type(right)
    if isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
    elif isinstance(left, np.ndarray):
        np.testing.assert_array_equal(left, right, strict=True)
    elif isinstance(left, dict):
        assert_same(list(left.items()), list(right.items()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    else:
        assert repr(left) == repr(right)


def as_data(value):
    return {"data": value, "data_format": "any"}


def round_trip(value):
    text = to_json(value)
    assert len(text.splitlines()) == 1
    VALIDATOR.validate(json.loads(text))
    return from_json(text.encode())


IMAGE = PIL.Image.frombytes("RGB", (2, 1), bytes([255, 0, 0, 0, 0, 255]))
CLIP = (np.array([0.5, -0.25], np.float32), 16000)
VIDEO = (np.arange(12, dtype=np.uint8).reshape(2, 1, 2, 3), {"fps": 2.0, "duration": None})
MEDIA_INPUTS = {
    "type": "multimodal",
    "prompt_token_ids": [1, 9, 9],
    "unexpanded_token_ids": [1, 9],
    "mm_kwargs": {"pixel_values": torch.tensor([[0.5, 1.0]])},
    "mm_data": {"image": [IMAGE], "audio": [CLIP], "video": [VIDEO]},
    "mm_hashes": {"image": ["ab"]},
    "mm_placeholders": {"image": [PlaceholderRange(1, 2)]},
}
EVERY_PARAMETER = SamplingParams(
    n=2,
    max_tokens=None,
    min_tokens=1,
    temperature=0.5,
    top_p=0.9,
    top_k=4,
    min_p=0.1,
    seed=2**64 - 1,
    repetition_penalty=1.1,
    presence_penalty=0.2,
    frequency_penalty=-0.2,
    stop="\n",
    stop_token_ids=[2],
    ignore_eos=True,
    include_stop_str_in_output=True,
    skip_special_tokens=False,
    logit_bias={5: -100},
    bad_words=["no"],
    logprobs=0,
    prompt_logprobs=1,
    structured_outputs={"json": {"type": "object"}},
    lora_adapter="adapter",
    extra_args={"exponential_decay_length_penalty": (4, 1.5)},
)
VALUES = [
    "Hi \u2028 東京 🙂",
    [1, 2, 3],
    {"prompt": "Hi", "cache_salt": "a", "multi_modal_data": None},
    {"prompt_token_ids": range(3), "token_type_ids": (0, np.int64(0), 1), "prompt": "label"},
    {"prompt_token_ids": torch.tensor([4, 5])},
    {"prompt_embeds": torch.tensor([[0.5, -2.0]], dtype=torch.bfloat16)},
    {"encoder_prompt": {"prompt": "Hi"}, "decoder_prompt": None},
    {"messages": [{"role": "user", "content": "Hi"}], "trust_content": True},
    {
        "prompt": "<image><image><image>",
        "multi_modal_data": {"image": [IMAGE, Path("cat.png"), b"\x89PNG"], "audio": CLIP},
        "multi_modal_uuids": {"image": ["one", None, None]},
        "mm_processor_kwargs": {"size": (4, 4)},
    },
    as_data({TAG: "tensor", 1: math.inf}),
    {"type": "token", "prompt_token_ids": [1], "truncated_tokens": 3},
    {"type": "embeds", "prompt_embeds": torch.zeros(2, 2), "prompt_token_ids": [-1, 4]},
    MEDIA_INPUTS,
    {
        "encoder": MEDIA_INPUTS | {"encoder_prompt_token_ids": [0]},
        "decoder": {"type": "token", "prompt_token_ids": [0]},
    },
    EVERY_PARAMETER,
]


@pytest.mark.parametrize("value", VALUES)
def test_every_kind_of_value_comes_back_as_it_was(value):
    assert_same(value, round_trip(value))


def test_a_file_of_version_1_still_opens():
    released = [*VALUES[:-1], EVERY_PARAMETER.replace(allowed_token_ids=None)]
    for value, line in zip(released, SAMPLE.read_bytes().splitlines(), strict=True):
        assert_same(value, from_json(line))


def test_the_schema_is_valid_and_has_every_sampling_parameter():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    fields = set(SamplingParams.__dataclass_fields__)
    assert set(json_schema()["$defs"]["sampling_params"]["properties"]) == fields
    every = EVERY_PARAMETER.replace(allowed_token_ids=[4, 5])
    assert set(json.loads(to_json(every))["value"]) == fields
    assert from_json(to_json(every)) == every


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("prompt", {}),
        ("prompt", {"prompt": 1}),
        ("prompt", {"prompt": "Hi", "cache_slat": "a"}),
        ("prompt", {"prompt": "Hi", "messages": []}),
        ("prompt", {"messages": [{"content": "Hi"}]}),
        ("prompt", [-1]),
        ("prompt", as_data([{TAG: "pickle"}])),
        ("prompt", as_data({"a": {TAG: "bytes"}})),
        ("inputs", "Hi"),
        ("inputs", {"type": "embeds", "prompt_token_ids": [1]}),
        ("sampling_params", {"top_p": 0}),
    ],
)
def test_the_schema_and_the_reader_both_refuse_a_wrong_value(kind, value):
    document = {"format": "promptwire", "version": 1, "kind": kind, "value": value}
    assert not VALIDATOR.is_valid(document)
    with pytest.raises(InputError):
        from_json(json.dumps(document))


_words = st.sampled_from([TAG, "tuple", "dict", "items", "bytes", "base64"]) | st.text(max_size=5)
_leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=5) | _words
_trees = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(_words | st.integers() | st.tuples(_words), inner, max_size=3)
    ),
    max_leaves=12,
)


@given(_trees)
def test_any_data_comes_back_even_where_it_looks_like_a_tag(tree):
    assert_same(as_data(tree), round_trip(as_data(tree)))


def test_the_json_form_itself_can_be_data():
    value = as_data(json.loads(to_json(MEDIA_INPUTS)))
    assert round_trip(value) == value


def test_data_at_the_nesting_limit_comes_back():
    tree = None
    for _ in range(64):
        tree = {1: tree}
    assert from_json(to_json(as_data(tree))) == as_data(tree)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(6.0).reshape(2, 3).T,
        torch.tensor([math.nan, math.inf], dtype=torch.float16),
        torch.tensor(True),
        torch.zeros(0, 3),
        torch.ones(1).expand(4),
        np.arange(24).reshape(2, 3, 4)[::-1, :, ::2],
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(3, np.uint16),
        np.float64(0.1),
        np.bool_(True),
        "\udc80",
    ],
)
def test_strides_ranks_and_odd_values_survive(value):
    assert_same(value, round_trip(as_data(value))["data"])


def test_a_subclass_of_a_plain_type_comes_back_as_that_type():
    class Ratio(float):
        pass

    value = [http.HTTPStatus.OK, http.HTTPMethod.GET, Ratio(0.5), Ratio("inf")]
    assert_same([200, "GET", 0.5, math.inf], round_trip(as_data(value))["data"])


def test_an_array_comes_back_writable():
    assert round_trip(as_data(np.zeros(2)))["data"].flags.writeable


def test_a_tensor_is_a_real_safetensors_file():
    rows = torch.rand(2, 4, requires_grad=True)
    tree = json.loads(to_json({"prompt_embeds": rows}))["value"]["prompt_embeds"]
    assert torch.equal(safetensors.torch.load(base64.b64decode(tree["safetensors"]))["value"], rows)


@pytest.mark.parametrize("mode", PIL.Image.MODES)
def test_an_image_of_any_mode_keeps_its_pixels(mode):
    image = PIL.Image.frombytes(mode, (3, 2), bytes(range(7, 31)))
    if mode in ("P", "PA"):
        image.putpalette(bytes(range(128)), "RGBA")
    assert_same(image, round_trip(as_data(image))["data"])


def test_an_opened_image_keeps_its_orientation_and_transparency():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    IMAGE.quantize(2).save(file, "PNG", exif=exif, transparency=0)
    back = round_trip(as_data(PIL.Image.open(file)))["data"]
    assert back.getexif()[0x0112] == 6
    assert back.convert("RGBA").tobytes() == PIL.Image.open(file).convert("RGBA").tobytes()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([object()], r"data\[0\] is an object, which has no JSON form"),
        ({"a": {1}}, "data.a is a set"),
        (np.array([None]), "data is an array of object"),
        (torch.eye(2).to_sparse(), "data is a tensor that safetensors cannot hold"),
        ("\ud83d\ude42", "two surrogates"),
        pytest.param(10**5000, "too large", id="huge"),
    ],
)
def test_what_would_not_come_back_is_refused_with_its_path(value, message):
    with pytest.raises(InputError, match=message):
        to_json(as_data(value))


def test_a_cycle_and_a_much_repeated_part_are_refused():
    cycle, doubled = [], [1]
    cycle.append(cycle)
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(InputError, match="max_nesting"):
        to_json(as_data(cycle))
    with pytest.raises(InputError, match="parts"):
        to_json(as_data(doubled))
