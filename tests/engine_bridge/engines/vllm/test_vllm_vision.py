"""SmolVLM on real vLLM."""

import pytest

from promptwire import SamplingParams, UnsupportedError
from promptwire.testing.conformance import VisionConformance
from support.media import QUICK, draw_shape
from support.models import SMOLVLM
from support.real_vllm import llm_of, vllm_bridge

pytestmark = pytest.mark.engines

GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def bridge():
    with vllm_bridge(SMOLVLM) as bridge:
        yield bridge


def question(*images, shape="circle", options=QUICK):
    parts = [{"type": "image", "image": image} for image in images]
    parts.append({"type": "text", "text": f"What color is the {shape}?"})
    return {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": options}


class TestConformance(VisionConformance):
    processor_options = QUICK


def test_it_takes_images_and_processes_them_itself(bridge):
    assert {"image", "audio", "video"} & bridge.capabilities.features == {"image"}
    assert "mm_kwargs" not in bridge.check(question(draw_shape()))


def test_a_request_that_fails_after_rendering_does_not_break_the_next_for_its_image(bridge):
    llm, prompt = llm_of(bridge), question(draw_shape("red"))
    with pytest.MonkeyPatch.context() as patch:

        def refuse(*arguments, **options):
            raise UnsupportedError("not this time")

        patch.setattr(llm, "generate", refuse)
        with pytest.raises(UnsupportedError, match="not this time"):
            bridge.complete(prompt, GREEDY)
    assert "red" in bridge.complete(prompt, GREEDY).text.lower()


@pytest.mark.parametrize("pin", [False, True])
def test_it_names_the_colour_of_a_shape_and_of_another_in_a_later_turn(bridge, pin):
    with bridge.session(pin=pin) as session:
        assert "red" in session.complete(question(draw_shape("red")), GREEDY).text.lower()
        second = session.complete(question(draw_shape("blue", "square"), shape="square"), GREEDY)
        assert "blue" in second.text.lower()
        held = len(session.token_ids) - 1
        words = {"messages": [{"role": "user", "content": "Say that again."}]}
        expected = session.fork().complete(words, GREEDY.replace(max_tokens=2))
        third = session.complete(words, GREEDY.replace(max_tokens=2))
        assert third.token_ids == expected.token_ids
        assert third.cached_tokens == held if pin else third.cached_tokens >= 128


@pytest.mark.parametrize("options", [QUICK, {}], ids=["whole", "split"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_vllm_expands_images_to_our_ids_and_the_processors_pixels(bridge, count, options):
    import torch

    images = [draw_shape(size=size) for size in [(224, 224), (300, 100), (64, 200)][:count]]
    ours = bridge.preprocessor.preprocess(question(*images, options=options))
    prompt = {
        "prompt_token_ids": ours["unexpanded_token_ids"],
        "multi_modal_data": {"image": images},
        "mm_processor_kwargs": options,
    }
    (theirs,) = llm_of(bridge).renderer.render_cmpl([prompt], skip_mm_cache=True)
    assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]
    pixels = torch.cat([item["pixel_values"].data for item in theirs["mm_kwargs"]["image"]])
    torch.testing.assert_close(pixels, ours["mm_kwargs"]["pixel_values"][0])


def test_an_adapter_is_refused_with_the_option_that_allows_it(bridge):
    with pytest.raises(UnsupportedError, match="enable_lora"):
        bridge.complete("Hi", GREEDY.replace(lora_adapter="any"))
