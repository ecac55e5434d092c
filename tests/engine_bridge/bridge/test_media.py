"""Media through the bridge and the transformers engine, against transformers' own `generate`."""

import pytest
import torch
import transformers

from promptwire import Bridge, EngineError, InputError, SamplingParams
from promptwire.testing import ScriptedEngine
from support.media import (
    QUICK,
    SPOKEN_WAV,
    draw_shape,
    noise_image,
    spoken_samples,
    write_video,
)
from support.media_families import IMAGE_SPELLINGS, family, image_prompt, reference
from support.tiny_media import QWEN_AUDIO

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)


def open_bridge(name):
    return Bridge(family(name), engine="transformers", dtype="float32", device="cpu")


def load(name):
    config = family(name).model.config
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(family(name).model.name, dtype=torch.float32)


def assert_as_generate(result, model, inputs):
    """The same prompt, the same reply, and the same logprobs."""
    details = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, do_sample=False, max_new_tokens=GREEDY.max_tokens, **details)
    assert result.prompt_token_ids + result.token_ids == output.sequences[0].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1)
    assert result.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


def ask(kind, item, question, **options):
    parts = [{"type": kind, kind: item}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": parts}]
    return {"messages": messages, "mm_processor_kwargs": QUICK | options}


@pytest.fixture(scope="module")
def smolvlm():
    with open_bridge("smolvlm") as bridge:
        yield bridge


@pytest.mark.slow
def test_smolvlm_names_the_colour_of_a_shape_and_of_another_in_a_later_turn(smolvlm):
    session, params = smolvlm.session(), SamplingParams(temperature=0, max_tokens=8)
    first = session.complete(ask("image", draw_shape("red"), "What color is the circle?"), params)
    square = draw_shape("blue", "square")
    second = session.complete(ask("image", square, "What color is the square?"), params)
    assert "red" in first.text.lower()
    assert "blue" in second.text.lower()
    assert session.inputs["mm_data"]["image"] == [draw_shape("red"), square]


@pytest.mark.slow
def test_smolvlm_answers_about_a_video_file(smolvlm, tmp_path):
    frames = [draw_shape("green").rotate(0, translate=(x, 0), fillcolor="white") for x in range(20)]
    video = write_video(tmp_path / "moving.mp4", frames)
    result = smolvlm.complete(
        ask("video", video, "What color is the circle?", num_frames=2), GREEDY
    )
    assert "green" in result.text.lower()
    assert result.prompt_token_ids.count(reference("smolvlm").image_token_id) == 2 * 64


@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl", "gemma3"])
def test_other_vision_families_reply_as_generate_does(name):
    model, spelling = load(name), IMAGE_SPELLINGS[name]
    images = [noise_image((64, 48), 1), noise_image((90, 200), 2)]
    groups = (images[:1], images[1:], images, [noise_image((64, 48), 3)])
    prompts = [image_prompt(*group, spelling=spelling) for group in groups]
    with open_bridge(name) as bridge:
        with pytest.raises(InputError, match="not an image"):
            bridge.complete(image_prompt(b"junk", spelling=spelling))
        results = bridge.complete_batch(prompts, GREEDY)
        for result, prompt, group in zip(results, prompts, groups, strict=True):
            inputs = reference(name)(text=[prompt["prompt"]], images=group, return_tensors="pt")
            assert_as_generate(result, model, inputs)
        # These two prompts differ only in their pixels.
        assert results[0].logprobs != pytest.approx(results[3].logprobs, abs=1e-2)
        again = bridge.complete(family(name).preprocess(prompts[2]), GREEDY)
        assert again.token_ids == results[2].token_ids

        session = bridge.session()
        session.complete(prompts[0], GREEDY)
        result = session.complete(prompts[1], GREEDY)
    whole = {"input_ids": torch.tensor([result.prompt_token_ids])}
    for key, tensor in session.inputs["mm_kwargs"].items():
        is_by_token = key.endswith("token_type_ids")
        whole[key] = tensor[:, : len(result.prompt_token_ids)] if is_by_token else tensor
    assert_as_generate(result, model, whole)


def test_a_decoder_only_audio_model_replies_as_generate_does():
    text, samples = f"{QWEN_AUDIO} What is said?", spoken_samples()
    inputs = reference("qwen2_audio")(
        text=text, audio=[samples], sampling_rate=16_000, return_tensors="pt"
    )
    with open_bridge("qwen2_audio") as bridge:
        result = bridge.complete(
            {"prompt": text, "multi_modal_data": {"audio": SPOKEN_WAV}}, GREEDY
        )
    assert_as_generate(result, load("qwen2_audio"), inputs)


@pytest.mark.slow
def test_whisper_gives_transformers_transcript_of_a_stereo_int16_wav():
    processor = reference("whisper")
    features = processor(spoken_samples(), sampling_rate=16_000, return_tensors="pt")
    ids = load("whisper").generate(**features, max_new_tokens=24)
    expected = processor.batch_decode(ids, skip_special_tokens=True)[0]
    assert "window" in expected

    audio = {"prompt": "", "multi_modal_data": {"audio": SPOKEN_WAV}}
    tags = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompts = [audio, {"encoder_prompt": audio, "decoder_prompt": tags}]
    with open_bridge("whisper") as bridge:
        results = bridge.complete_batch(prompts, SamplingParams(temperature=0, max_tokens=24))
    assert [result.text for result in results] == [expected, expected]
    assert results[0].decoder_prompt_token_ids == results[1].decoder_prompt_token_ids


@pytest.mark.parametrize("context", ["", "<|startofprev|> Vorher."])
def test_an_open_decoder_prompt_gets_the_language_that_the_model_hears(context):
    pre = family("whisper")
    prompt = {"prompt": context, "multi_modal_data": {"audio": SPOKEN_WAV}}
    with Bridge(pre, engine=ScriptedEngine(["<|de|>", " Hallo"] * 2)) as bridge:
        result = bridge.complete(prompt)
        assert "".join(delta.text for delta in bridge.generate(prompt)) == result.text == " Hallo"
    start = pre.decode(result.decoder_prompt_token_ids, skip_special_tokens=False)
    assert start == f"{context}<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"


@pytest.mark.parametrize(("kind", "run"), [("image", "complete"), ("chat", "generate")])
def test_a_placeholder_sampled_beside_media_fails_its_turn_alone(tmp_path, kind, run):
    picture = image_prompt(draw_shape("red"), mm_processor_kwargs=QUICK)
    chunk = picture if kind == "image" else ask("image", draw_shape("red"), "What is it?")
    token = reference("smolvlm").image_token_id
    engine = ScriptedEngine(lambda _: [70, token, 71] if len(engine.requests) == 2 else [70])
    with Bridge(family("smolvlm"), engine=engine) as bridge:
        session = bridge.session()
        session.complete(chunk)
        before = session.token_ids, session.turns
        with pytest.raises(EngineError, match=rf"'<image>'.*logit_bias=\{{{token}: -100\}}"):
            session.complete(chunk) if run == "complete" else list(session.generate(chunk))
        assert (session.token_ids, session.turns) == before

        session.complete(picture)
        session.save(tmp_path / "session.json")
        assert bridge.load_session(tmp_path / "session.json").token_ids == session.token_ids
        assert bridge.complete(session.inputs).prompt_token_ids == session.token_ids


def test_a_turn_cannot_sample_an_id_that_only_an_expansion_holds():
    token = family("gemma3").model.config.image_token_id
    with Bridge(family("gemma3"), engine=ScriptedEngine([[token]])) as bridge:
        session = bridge.session()
        with pytest.raises(EngineError, match="<image_soft_token>"):
            session.complete(ask("image", noise_image(), "What?") | {"mm_processor_kwargs": None})


def test_a_reply_outside_a_session_may_hold_a_placeholder():
    token = reference("llava").image_token_id
    with Bridge(family("llava"), engine=ScriptedEngine([[70, token]])) as bridge:
        assert bridge.complete("Hi").token_ids[:2] == [70, token]


def test_a_text_session_keeps_a_sampled_placeholder_and_then_takes_no_media(tmp_path):
    token, path = reference("llava").image_token_id, tmp_path / "session.json"
    with Bridge(family("llava"), engine=ScriptedEngine(lambda _: [token])) as bridge:
        session = bridge.session()
        session.complete([50])
        session.save(path)
        for each in (session, bridge.load_session(path)):
            assert each.token_ids[:2] == [50, token]
            with pytest.raises(InputError, match="the session has 1 '<image>' placeholder, but 0"):
                each.complete(image_prompt(noise_image()))
            assert each.complete([51]).token_ids[0] == token
