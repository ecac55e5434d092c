import base64
import io

import pytest
import torch
from transformers import AutoProcessor

from promptwire import Bridge, InputError, InputPreprocessor, Limits, SamplingParams
from promptwire.inputs._checks import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.testing import ScriptedEngine
from support.chat_templates import assistant, user
from support.media import QUICK, SPOKEN_WAV, draw_shape
from support.models import SMOLVLM
from support.tiny_media import save_tiny_llava, save_tiny_qwen2_audio

RED, BLUE = draw_shape("red", size=(32, 32)), draw_shape("blue", size=(32, 32))
ASK = {"type": "text", "text": "What is it?"}


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def picture(image):
    return {"type": "image", "image": image}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return InputPreprocessor.from_pretrained(save_tiny_llava(tmp_path_factory.mktemp("llava")))


@pytest.fixture(scope="module")
def smolvlm():
    return InputPreprocessor.from_pretrained(SMOLVLM)


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_ids_and_pixels_equal_the_processors_apply_chat_template(request, family):
    model, options = request.getfixturevalue(family), QUICK if family == "smolvlm" else {}
    answer = assistant([{"type": "text", "text": "Red."}])
    messages = [user([picture(RED), ASK]), answer, user([ASK, picture(BLUE)])]
    inputs = model.preprocess({"messages": messages, "mm_processor_kwargs": options})
    expected = AutoProcessor.from_pretrained(model.model.name).apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=dict(options),
    )
    assert inputs["prompt_token_ids"] == expected["input_ids"][0].tolist()
    assert torch.equal(inputs["mm_kwargs"]["pixel_values"], expected["pixel_values"])


def test_every_spelling_of_an_image_gives_the_same_inputs(llava, tmp_path):
    (tmp_path / "red.png").write_bytes(png(RED))
    encoded = base64.b64encode(png(RED)).decode()
    url = f"data:image/png;base64,{encoded}"
    prompts = [
        {"messages": [user([part, ASK])]}
        for part in (
            picture(RED),
            {"type": "image", "path": tmp_path / "red.png"},
            {"type": "image", "url": url},
            {"type": "image", "base64": encoded},
            {"type": "image_url", "image_url": url},
            {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        )
    ]
    prompts.append(
        {"messages": [user([{"type": "image"}, ASK])], "multi_modal_data": {"image": RED}}
    )
    prompts.append({"data": prompts[5], "data_format": "openai-chat"})
    first, *others = [
        (p["prompt_token_ids"], p["mm_hashes"]) for p in llava.preprocess_batch(prompts)
    ]
    assert others == [first] * 7


def test_a_parts_uuid_finds_its_image_again(llava):
    sent = llava.preprocess({"messages": [user([picture(RED) | {"uuid": "red"}, ASK])]})
    found = llava.preprocess({"messages": [user([{"type": "image", "uuid": "red"}, ASK])]})
    assert found["mm_hashes"] == sent["mm_hashes"]


def test_input_audio_is_the_file_that_it_encodes(tmp_path):
    model = InputPreprocessor.from_pretrained(save_tiny_qwen2_audio(tmp_path))
    data = base64.b64encode(SPOKEN_WAV.read_bytes()).decode()
    inline, by_path = (
        model.preprocess({"messages": [user([part, ASK])]})
        for part in (
            {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
            {"type": "audio", "path": SPOKEN_WAV},
        )
    )
    assert inline["mm_hashes"] == by_path["mm_hashes"]
    assert len(inline["mm_placeholders"]["audio"]) == 1


def test_an_image_model_takes_a_video_part_as_its_frames(smolvlm):
    prompt = {"messages": [user([{"type": "video", "video": [RED, BLUE]}, ASK])]}
    inputs = smolvlm.preprocess(prompt | {"mm_processor_kwargs": QUICK})
    assert len(inputs["mm_placeholders"]["image"]) == 2


@pytest.mark.parametrize("texts", [["<image>"], ["<ima", "ge>"], ["<fake_token_around_image>"]])
def test_a_spelt_placeholder_stays_text(smolvlm, texts):
    parts = [{"type": "text", "text": text} for text in texts]
    assert "".join(texts) in smolvlm.decode(smolvlm.token_ids({"messages": [user(parts)]}))
    prompt = {"messages": [user([picture(RED), *parts])], "mm_processor_kwargs": QUICK}
    inputs = smolvlm.preprocess(prompt)
    assert len(inputs["mm_placeholders"]["image"]) == 1
    assert "".join(texts) in smolvlm.decode(inputs["prompt_token_ids"])


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("texts", [["<image>"], ["<ima", "ge>"]])
def test_only_trusted_content_can_spell_a_placeholder(smolvlm, role, texts):
    parts = [{"type": "text", "text": text} for text in texts]
    messages = [user([ASK]), assistant([ASK]), {"role": role, "content": parts}]
    raw = smolvlm.tokenizer.encode(
        pipeline_of(smolvlm).media.processor.apply_chat_template(
            messages, add_generation_prompt=True
        )
    )
    token = smolvlm.model.config.image_token_id
    assert token in raw
    ids = smolvlm.token_ids({"messages": messages})
    assert token not in ids
    assert smolvlm.tokenizer.decode(ids) == smolvlm.tokenizer.decode(raw)
    media = {"multi_modal_data": {"image": RED}, "mm_processor_kwargs": QUICK}
    trusted = smolvlm.preprocess({"messages": messages, "trust_content": True, **media})
    assert trusted["unexpanded_token_ids"] == raw


@pytest.mark.parametrize(
    ("part", "keys", "message"),
    [
        ({"type": "image"}, {}, r"content\[0\] has no image"),
        (picture(RED), {"multi_modal_data": {"image": BLUE}}, "one of the two places"),
        (picture(RED), {"multi_modal_uuids": {"image": ["a", "b"]}}, "2 entries.*1 image"),
        (picture(RED) | {"url": "a"}, {}, "both 'image' and 'url'"),
        ({"type": "image", "pth": "a"}, {}, "did you mean 'path'"),
        ({"type": "image", "base64": "?"}, {}, "not valid base64"),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, {}, "detail"),
        ({"type": "image_url", "image_url": "http://127.0.0.1/a.png"}, {}, "fetcher"),
        ({"type": "audio", "audio": b""}, {}, "audio, which this model does not take"),
    ],
)
def test_a_wrong_part_is_named(llava, part, keys, message):
    with pytest.raises(InputError, match=message):
        llava.preprocess({"messages": [user([part, ASK])], **keys})


def test_base64_past_the_limit_is_refused_undecoded(llava):
    small = InputPreprocessor.from_pretrained(llava.model.name, limits=Limits(max_media_bytes=9))
    with pytest.raises(InputError, match="base64 is larger than limits.max_media_bytes"):
        small.preprocess({"messages": [user([{"type": "image", "base64": "?" * 20}])]})


def test_a_text_model_refuses_an_image(pre):
    with pytest.raises(InputError, match=r"messages\[0\].content\[0\] is image"):
        pre.preprocess({"messages": [user([picture(RED), ASK])]})


@pytest.mark.parametrize("listed", [False, True])
def test_an_image_goes_with_the_turn_that_truncation_drops(llava, listed):
    last = llava.preprocess({"messages": [user([picture(BLUE), ASK])]})
    red, blue = ({"type": "image"},) * 2 if listed else (picture(RED), picture(BLUE))
    prompt = {"messages": [user([red, ASK]), assistant("Red."), user([blue, ASK])]}
    prompt["multi_modal_data"] = {"image": [RED, BLUE]} if listed else None
    cut = llava.preprocess(prompt, max_length=len(last["prompt_token_ids"]), truncate="left")
    assert (cut["prompt_token_ids"], cut["mm_hashes"]) == (
        last["prompt_token_ids"],
        last["mm_hashes"],
    )


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_a_session_takes_an_image_in_a_later_turn(request, family):
    model = request.getfixturevalue(family)
    options = {"mm_processor_kwargs": QUICK if family == "smolvlm" else None}
    turns = [user([picture(RED), ASK]), assistant("Red."), user([picture(BLUE), ASK])]
    reply = model.tokenizer.encode(
        " Red." if family == "smolvlm" else "Red.", add_special_tokens=False
    )
    with Bridge(model, engine=ScriptedEngine([reply, reply])) as bridge:
        session = bridge.session()
        for message in turns[::2]:
            session.complete(
                {"messages": [message], **options}, SamplingParams(max_tokens=len(reply))
            )
        assert session.matches_template
    whole = model.preprocess({"messages": turns, **options})
    assert session.token_ids == whole["prompt_token_ids"] + reply
    assert session.inputs["mm_hashes"] == whole["mm_hashes"]


@pytest.mark.parametrize(
    ("part", "usual"),
    [
        ({"type": "input_image", "image_url": "a", "detail": "auto"}, ("image_url", "a")),
        ({"image_url": "a"}, ("image_url", "a")),
        ({"type": "image_pil", "image_pil": "a"}, ("image", "a")),
        ({"type": "image", "image": "a", "text": None, "cache_control": {}}, ("image", "a")),
    ],
)
def test_other_spellings_of_an_image_part_become_the_usual_ones(part, usual):
    kind, source = usual
    checked = checked_prompt({"messages": [{"role": "user", "content": [part]}]})
    assert checked["messages"][0]["content"] == [{"type": kind, kind: source}]
