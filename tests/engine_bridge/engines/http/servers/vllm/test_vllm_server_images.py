"""The real vLLM server with a vision model. Only this module gives it trained weights."""

import json

import pytest

from promptwire import Bridge, EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.testing.conformance import VisionConformance
from support.media import draw_shape
from support.models import SMOLVLM

pytestmark = pytest.mark.engines

WHOLE_IMAGE = {"do_image_splitting": False}
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def server(run_vllm):
    with run_vllm(
        SMOLVLM,
        *("--max-model-len", "2048", "--enable-scale-out", "--skip-mm-profiling"),
        *("--mm-processor-kwargs", json.dumps(WHOLE_IMAGE)),
    ) as server:
        yield server


@pytest.fixture(scope="module")
def bridge(server):
    options = {"mm_processor_kwargs": WHOLE_IMAGE}
    with Bridge(SMOLVLM, engine=server.url, engine_options=options) as bridge:
        yield bridge


class TestConformance(VisionConformance):
    processor_options = WHOLE_IMAGE


def question(colour, **options):
    parts = [
        {"type": "image", "image": draw_shape(colour)},
        {"type": "text", "text": "What color is the circle in this image?"},
    ]
    return {
        "messages": [{"role": "user", "content": parts}],
        "mm_processor_kwargs": WHOLE_IMAGE,
    } | options


def test_flags_that_are_off_are_not_declared(bridge):
    assert bridge.capabilities.features == {"image", "cache_salt", "embed"}


def test_it_names_the_colour_of_a_shape_and_of_another_in_a_later_turn(bridge):
    session = bridge.session(cache_salt="me@example.org")
    assert "red" in (session.complete(question("red"), GREEDY)).text.lower()
    assert "blue" in (session.complete(question("blue"), GREEDY)).text.lower()


def test_logprobs_with_an_image_are_those_of_transformers(bridge):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    prompt = question("red")
    unlikely = 5000
    params = GREEDY.replace(max_tokens=2, logprobs=3, prompt_logprobs=0, logit_bias={unlikely: 100})
    result = bridge.complete(prompt, params)

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(prompt["messages"], add_generation_prompt=True)
    inputs = processor(text=text, images=[draw_shape("red")], return_tensors="pt", **WHOLE_IMAGE)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        rows = model(**inputs).logits[0].log_softmax(-1)
    ids = inputs["input_ids"][0].tolist()
    assert (result.prompt_token_ids, result.token_ids) == (ids, [unlikely] * 2)
    assert result.logprobs[0] == pytest.approx(rows[-1, unlikely].item(), abs=0.02)
    assert list(result.top_logprobs[0]) == rows[-1].topk(3).indices.tolist()
    assert result.prompt_logprobs[-1] == pytest.approx(rows[-2, ids[-1]].item(), abs=0.02)


def test_a_refused_request_does_not_spoil_the_next_for_its_image(bridge):
    prompt = question("green")
    with pytest.raises(InputError, match="error 400"):
        bridge.complete(prompt, GREEDY.replace(structured_outputs={"regex": "(a"}))
    choice = {"choice": ["Red", "Green", "Blue"]}
    assert (bridge.complete(prompt, GREEDY.replace(structured_outputs=choice))).text == "Green"


def test_processor_options_that_the_server_would_ignore_are_refused(bridge):
    prompt = question("red", mm_processor_kwargs=WHOLE_IMAGE | {"do_normalize": False})
    with pytest.raises(UnsupportedError, match="applies only its own"):
        bridge.complete(prompt, GREEDY)


def test_a_server_that_expands_an_image_differently_is_caught(bridge, server):
    caught = pytest.raises(EngineError, match="expanded the images to other ids")
    with Bridge(bridge.preprocessor, engine=server.url) as unaware, caught:
        unaware.complete(question("red", mm_processor_kwargs=None), GREEDY)
