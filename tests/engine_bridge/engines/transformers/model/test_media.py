"""Media in a batch and in a session. The reference is `generate` on the same tensors."""

import pytest
import torch
import transformers as hf
from PIL import Image

from promptwire import AsyncBridge, SamplingParams
from support import tiny_media

FAMILIES = {
    "llava": (tiny_media.save_tiny_llava, tiny_media.LLAVA_IMAGE),
    "llava_next": (tiny_media.save_tiny_llava_next, tiny_media.LLAVA_IMAGE),
    "qwen2_vl": (tiny_media.save_tiny_qwen2_vl, tiny_media.QWEN_IMAGE),
    "gemma3": (tiny_media.save_tiny_gemma3, tiny_media.GEMMA_IMAGE),
}


class Family:
    def __init__(self, bridge, folder, marker):
        self.bridge, self.marker = bridge, marker
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder)

    def prompt(self, text, colour, size=(84, 56)):
        image = Image.new("RGB", size, colour)
        return {"prompt": text.format(self.marker), "multi_modal_data": {"image": image}}

    def assert_replies(self, result, inputs, **options):
        if "type" not in inputs:
            inputs = self.bridge.preprocessor.preprocess(inputs)
        ids = torch.tensor([inputs["prompt_token_ids"]])
        output = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=len(result.token_ids),
            output_logits=True,
            return_dict_in_generate=True,
            **inputs.get("mm_kwargs", {}),
            **options,
        )
        reply = output.sequences[0, ids.shape[1] :].tolist()
        assert result.token_ids == reply
        if not options:
            steps = zip(output.logits, reply, strict=True)
            expected = [float(logits[0].log_softmax(-1)[token]) for logits, token in steps]
            assert result.logprobs == pytest.approx(expected, abs=1e-3)


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, **fields)


@pytest.fixture(scope="module", params=FAMILIES)
async def family(request, tmp_path_factory):
    save, marker = FAMILIES[request.param]
    folder = save(tmp_path_factory.mktemp(request.param))
    async with AsyncBridge(folder, engine="transformers", device="cpu") as bridge:
        yield Family(bridge, folder, marker)


async def test_images_and_text_share_a_batch(family):
    prompts = [
        family.prompt("See {} and say.", "red"),
        {"prompt": "No picture comes with this one."},
        family.prompt("{}", "green", (56, 140)),
    ]
    results = await family.bridge.complete_batch(prompts, [greedy(n) for n in (4, 9, 7)])
    assert [len(result.token_ids) for result in results] == [4, 9, 7]
    for result, prompt in zip(results, prompts, strict=True):
        family.assert_replies(result, prompt)


async def test_another_image_under_the_same_ids_is_not_taken_from_the_cache(family):
    prompts = [family.prompt("{} is what?", colour) for colour in ("blue", "yellow", "blue")]
    first, other, again = [await family.bridge.complete(p, greedy(5)) for p in prompts]
    assert first.prompt_token_ids == other.prompt_token_ids
    assert first.logprobs != pytest.approx(other.logprobs, abs=1e-3)
    family.assert_replies(other, prompts[1])
    family.assert_replies(again, prompts[2])
    (span,) = family.bridge.preprocessor.preprocess(prompts[1])["mm_placeholders"]["image"]
    assert other.cached_tokens <= span.offset
    assert again.cached_tokens == len(again.prompt_token_ids) - 1


async def test_a_known_image_is_not_read_again_as_text_beside_a_longer_prompt(family):
    await family.bridge.complete(family.prompt("Here: {} a", "orange"), greedy(1))
    prompts = [family.prompt("Here: {} b", "orange"), {"prompt": "One two three four five six."}]
    results = await family.bridge.complete_batch(prompts, greedy(4))
    for result, prompt in zip(results, prompts, strict=True):
        family.assert_replies(result, prompt)


async def test_a_session_takes_an_image_in_any_turn(family):
    session = family.bridge.session()
    chunks = ["Hello.", family.prompt(" {}", "white"), " Go on.", family.prompt("{} Now?", "cyan")]
    for chunk in [*chunks, " And then?"]:
        trial = session.fork()
        known = len(session.token_ids)
        result = await session.complete(chunk, greedy(4))
        await trial.complete(chunk, greedy(0))
        family.assert_replies(result, trial.inputs)
        if isinstance(chunk, str) or family.model.config.model_type != "gemma3":
            assert result.cached_tokens >= known - 1


async def test_beams_and_prompt_logprobs_see_the_image(family):
    prompt = family.prompt("Look: {} It shows", "purple")
    beams = await family.bridge.complete(prompt, greedy(4, extra_args={"num_beams": 2}))
    family.assert_replies(beams, prompt, num_beams=2)
    result = await family.bridge.complete(prompt, greedy(1, prompt_logprobs=0))
    inputs = family.bridge.preprocessor.preprocess(prompt)
    ids = inputs["prompt_token_ids"]
    logits = family.model(input_ids=torch.tensor([ids]), **inputs["mm_kwargs"]).logits
    expected = logits[0, -2].log_softmax(-1)[ids[-1]].item()
    assert result.prompt_logprobs[-1] == pytest.approx(expected, abs=1e-3)


async def test_likelihoods_see_the_image(family):
    prompt, choices = family.prompt("Look: {}", "pink"), [[40, 41, 42], [43, 44]]
    found = await family.bridge.loglikelihood(prompt, choices)
    inputs = family.bridge.preprocessor.preprocess(prompt)
    for ids, likelihood in zip(choices, found, strict=True):
        tensors = {
            name: torch.nn.functional.pad(value, (0, len(ids))) if "token_type" in name else value
            for name, value in inputs["mm_kwargs"].items()
        }
        whole = torch.tensor([inputs["prompt_token_ids"] + ids])
        logits = family.model(input_ids=whole, **tensors).logits[0, -len(ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
        assert likelihood.logprob == pytest.approx(expected, abs=1e-3)


async def test_a_reply_to_an_image_continues_after_a_pause(family):
    prompt, ids = family.prompt("Wait {} here", "brown"), []
    async for delta in family.bridge.generate(prompt, greedy(60, ignore_eos=True)):
        if not ids:
            await family.bridge.update_weights(family.model)
        ids += delta.token_ids
    assert ids == (await family.bridge.complete(prompt, greedy(60, ignore_eos=True))).token_ids
