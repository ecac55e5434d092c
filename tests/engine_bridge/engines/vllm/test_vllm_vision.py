"""A tiny random SmolVLM on real vLLM."""

import pytest
import torch
import transformers

from promptwire import SamplingParams, UnsupportedError
from promptwire.testing.conformance import VisionConformance
from support.media import QUICK, draw_shape
from support.models import SMOLVLM
from support.real_vllm import llm_of, vllm_bridge

pytestmark = pytest.mark.engines

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0)


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    layers = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    layers |= {"num_attention_heads": 2, "initializer_range": 0.2}
    config.vision_config.update(layers)
    config.text_config.update(layers | {"num_key_value_heads": 1, "head_dim": 32})
    config.initializer_range = 0.2
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(folder)
    with vllm_bridge(str(folder), {"max_num_seqs": 8}) as bridge:
        yield bridge


def load_model(bridge):
    return transformers.AutoModelForImageTextToText.from_pretrained(bridge.preprocessor.model.name)


def assert_sees(bridge, result, images, model=None):
    """The first id of the reply has the logprob that a forward pass on these images gives it."""
    processor = transformers.AutoProcessor.from_pretrained(bridge.preprocessor.model.name)
    pixels = processor.image_processor([images], return_tensors="pt", **QUICK)["pixel_values"]
    ids = torch.tensor([result.prompt_token_ids])
    logits = (model or load_model(bridge))(input_ids=ids, pixel_values=pixels).logits[0, -1]
    expected = logits.log_softmax(-1)[result.token_ids[0]].item()
    assert result.logprobs[0] == pytest.approx(expected, abs=1e-3)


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
    assert_sees(bridge, bridge.complete(prompt, GREEDY), [draw_shape("red")])


@pytest.mark.parametrize("pin", [False, True])
def test_a_session_sees_an_image_and_another_in_a_later_turn(bridge, pin):
    with bridge.session(pin=pin) as session:
        red, blue = draw_shape("red"), draw_shape("blue", "square")
        assert_sees(bridge, session.complete(question(red), GREEDY), [red])
        assert_sees(bridge, session.complete(question(blue, shape="square"), GREEDY), [red, blue])
        held = len(session.token_ids) - 1
        words = {"messages": [{"role": "user", "content": "Say that again."}]}
        expected = session.fork().complete(words, GREEDY.replace(max_tokens=2))
        third = session.complete(words, GREEDY.replace(max_tokens=2))
        assert third.token_ids == expected.token_ids
        assert third.cached_tokens == held if pin else third.cached_tokens >= 128


@pytest.mark.parametrize(
    ("count", "options"), [(1, QUICK), (3, QUICK), (2, {})], ids=["one", "three", "split"]
)
def test_vllm_expands_images_to_our_ids_and_the_processors_pixels(bridge, count, options):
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


def test_an_image_is_encoded_again_by_new_weights(bridge):
    image, model = draw_shape("green"), load_model(bridge)
    before = bridge.complete(question(image), GREEDY)
    for weight in model.model.connector.parameters():
        weight.data.neg_()
    bridge.update_weights(model)
    after = bridge.complete(question(image), GREEDY)
    assert after.logprobs[0] != pytest.approx(before.logprobs[0], abs=1e-2)
    assert_sees(bridge, after, [image], model)
