import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from promptwire import (
    Bridge,
    InputError,
    IOProcessor,
    PromptwireError,
    SamplingParams,
    UnsupportedError,
)
from promptwire.preprocess import pipeline_of
from promptwire.testing import ScriptedEngine
from support.media import SPOKEN_WAV, noise_image
from support.media_families import family, fresh, image_prompt, reference
from support.tiny_media import QWEN_AUDIO

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin"
IMAGE = noise_image()


class Identity:
    def pre_process(self, data):
        if isinstance(data, Exception):
            raise data
        return data


@pytest.fixture
def own():
    """A preprocessor whose `same` format takes a prompt as its data."""
    pre = fresh()
    pre.register_io_processor("same", Identity())
    return pre


def data_prompt(data, name="same", **keys):
    return {"data": data, "data_format": name} | keys


def install_entry_point(folder, monkeypatch, package, target):
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[promptwire.io_processors]\nfound = {target}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize(
    "prompt",
    ["Hi", [5, 6], image_prompt(IMAGE), {"messages": [{"role": "user", "content": "Hi"}]}],
    ids=["text", "ids", "image", "chat"],
)
def test_a_plugin_may_give_any_prompt(own, prompt):
    assert isinstance(Identity(), IOProcessor)
    assert own.token_ids(data_prompt(prompt)) == own.token_ids(prompt)


def test_the_salt_and_the_media_keys_carry_over(own):
    keys = {
        "cache_salt": "s",
        "multi_modal_data": {"image": IMAGE},
        "multi_modal_uuids": {"image": "photo"},
        "mm_processor_kwargs": {"do_normalize": False},
    }
    made = {"prompt": "<image>", "mm_processor_kwargs": {"do_rescale": False}}
    inputs = own.preprocess(data_prompt(made, **keys))
    both = {"do_normalize": False, "do_rescale": False}
    expected = own.preprocess(made | keys | {"mm_processor_kwargs": both})
    for key in ("cache_salt", "mm_hashes", "mm_processor_kwargs"):
        assert inputs[key] == expected[key]


def test_the_salt_reaches_both_sides_of_a_pair():
    pre = fresh("whisper")
    pre.register_io_processor("same", Identity())
    pair = {"encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": SPOKEN_WAV}}}
    inputs = pre.preprocess(data_prompt(pair, cache_salt="s"))
    assert inputs["encoder"]["cache_salt"] == inputs["decoder"]["cache_salt"] == "s"


@pytest.mark.parametrize(
    ("key", "ours", "theirs"),
    [
        ("cache_salt", "a", "b"),
        ("mm_processor_kwargs", {"do_rescale": True}, {"do_rescale": False}),
        ("multi_modal_data", {"image": IMAGE}, {"image": IMAGE}),
    ],
)
def test_neither_the_plugin_nor_the_prompt_overrules_the_other(own, key, ours, theirs):
    with pytest.raises(InputError, match=f"'same' plugin and the data prompt both set {key}"):
        own.preprocess(data_prompt({"prompt": "<image>", key: theirs}, **{key: ours}))


def test_uuids_are_counted_against_the_plugins_items(own):
    with pytest.raises(InputError, match="has 2 entries"):
        own.preprocess(data_prompt(image_prompt(IMAGE), multi_modal_uuids={"image": ["a", "b"]}))


def test_an_unknown_format_lists_the_known_ones(own):
    for name, end in (("csv", "same$"), ("imgae", "same; did you mean 'image'")):
        with pytest.raises(InputError, match=f"'{name}'.* audio, image, .*openai-chat, {end}"):
            own.preprocess(data_prompt(1, name))


@pytest.mark.parametrize(
    "rubbish", [None, 3, {"promt": "Hi"}, data_prompt("Hi"), {"type": "token"}]
)
def test_a_plugin_that_returns_rubbish_is_named(own, rubbish):
    with pytest.raises(InputError, match="the 'same' plugin gave"):
        own.preprocess(data_prompt(rubbish))


def test_a_plugin_that_raises_is_named_and_the_cause_is_kept(own):
    cause = KeyError("column")
    with pytest.raises(InputError, match=r"'same' plugin of prompts\[1\].*KeyError") as caught:
        own.preprocess_batch(["Hi", data_prompt(cause)])
    assert caught.value.__cause__ is cause
    with pytest.raises(UnsupportedError, match="'same' plugin.*needs a library"):
        own.preprocess(data_prompt(UnsupportedError("needs a library")))


@pytest.mark.parametrize(
    ("plugin", "message"), [(Identity, r"Identity\(\)"), (print, "no pre_process method")]
)
def test_what_is_no_plugin_is_refused_when_it_is_registered(own, plugin, message):
    with pytest.raises(InputError, match=message):
        own.register_io_processor("bad", plugin)


def test_a_plugin_cannot_change_the_callers_data(own):
    class Consuming:
        def pre_process(self, data):
            return data["texts"].pop()

    own.register_io_processor("consuming", Consuming())
    data = {"texts": ["Hi"]}
    assert own.token_ids(data_prompt(data, "consuming")) == own.token_ids("Hi")
    assert data == {"texts": ["Hi"]}


def test_a_registered_plugin_replaces_a_built_in_one_on_its_own_preprocessor_only(own):
    own.register_io_processor("image", Identity())
    assert own.token_ids(data_prompt("Hi", "image")) == own.token_ids("Hi")
    with pytest.raises(InputError, match="unknown data_format"):
        fresh().preprocess(data_prompt("Hi"))


def test_a_step_after_the_prompt_that_fails_is_named(own):
    class BadResult(Identity):
        def post_process(self, result):
            raise ValueError("no answer")

    class BadParams(Identity):
        def sampling_params(self, data, params):
            return {"max_tokens": 1}

    own.register_io_processor("result", BadResult())
    own.register_io_processor("params", BadParams())
    with Bridge(own, engine=ScriptedEngine("Yes")) as bridge:
        with pytest.raises(
            PromptwireError, match="'result' plugin failed on the result.*no answer"
        ):
            bridge.complete(data_prompt("Hi", "result"))
        with pytest.raises(InputError, match="'params' plugin gave a dict"):
            bridge.complete(data_prompt("Hi", "params"))
        assert bridge.complete(data_prompt("Hi")).data is None


@pytest.mark.slow
def test_the_example_works_once_it_is_installed_as_a_package(tmp_path, monkeypatch):
    pre = fresh()
    prompt = data_prompt({"question": "2 + 2?", "choices": ["3", "4"]}, "multiple-choice")
    with pytest.raises(InputError, match="unknown data_format"):
        pre.preprocess(prompt)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path, EXAMPLE]
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path)

    with Bridge(pre, engine=ScriptedEngine(" B, of course")) as bridge:
        result = bridge.complete(prompt, SamplingParams(max_tokens=9))
    assert pre.decode(result.prompt_token_ids) == "Question: 2 + 2?\nA. 3\nB. 4\nAnswer:"
    assert (result.text, result.data) == (" B", 1)
    assert Path(sys.modules.pop("multiple_choice").__file__).parent == tmp_path


def test_a_broken_entry_point_is_named_and_harms_no_other_format(own, tmp_path, monkeypatch):
    install_entry_point(tmp_path, monkeypatch, "broken", "no_such_module:Plugin")
    with pytest.raises(InputError, match=r"'found' plugin \(no_such_module:Plugin\) cannot be"):
        own.preprocess(data_prompt(1, "found"))
    assert own.token_ids(data_prompt("Hi")) == own.token_ids("Hi")


def test_two_packages_with_one_format_are_not_chosen_between(own, tmp_path, monkeypatch):
    install_entry_point(tmp_path, monkeypatch, "one", "one:Plugin")
    install_entry_point(tmp_path, monkeypatch, "two", "two:Plugin")
    with pytest.raises(InputError, match="one:Plugin, two:Plugin"):
        own.preprocess(data_prompt(1, "found"))


def test_the_image_format_asks_its_question_through_the_chat_template():
    pre, images = family("llava"), [IMAGE, noise_image(seed=1)]
    inputs = pre.preprocess(data_prompt({"image": images, "prompt": "Which?"}, "image"))
    text = pre.decode(inputs["unexpanded_token_ids"], skip_special_tokens=False)
    assert text == "<|im_start|>user\n<image><image>Which?<|im_end|>\n<|im_start|>assistant\n"
    assert inputs["mm_data"]["image"] == images
    assert pre.preprocess(data_prompt(np.array(IMAGE), "image"))["mm_data"]["image"] == [IMAGE]


def test_a_question_that_has_the_placeholder_is_the_whole_prompt():
    pre, data = family("llava"), {"image": IMAGE, "prompt": "A <image> of"}
    expected = pre.token_ids({"prompt": "A <image> of", "multi_modal_data": {"image": IMAGE}})
    assert pre.token_ids(data_prompt(data, "image")) == expected


def test_without_a_template_the_placeholders_come_first():
    processor = copy.copy(reference("llava"))
    processor.chat_template = None
    pre = fresh(processor=processor)
    tokenizer = pipeline_of(pre).tokenizer = copy.copy(pipeline_of(pre).tokenizer)
    tokenizer.reference = copy.copy(tokenizer.reference)
    tokenizer.reference.chat_template = None
    ids = pre.token_ids(data_prompt({"image": IMAGE, "prompt": "Look."}, "image"))
    assert ids == pre.token_ids(image_prompt(IMAGE))


def test_the_audio_format_serves_whisper_and_a_chat_model():
    whisper, start = family("whisper"), "<|startoftranscript|><|en|>"
    direct = whisper.preprocess({"prompt": start, "multi_modal_data": {"audio": SPOKEN_WAV}})
    inputs = whisper.preprocess(data_prompt({"audio": SPOKEN_WAV, "prompt": start}, "audio"))
    assert inputs["decoder"] == direct["decoder"]
    bare = whisper.preprocess(data_prompt(SPOKEN_WAV, "audio"))
    assert bare["encoder"]["mm_hashes"] == direct["encoder"]["mm_hashes"]

    pre = family("qwen2_audio")
    chat = pre.preprocess(data_prompt((np.zeros(8000), 8000), "audio"))
    text = pre.decode(chat["unexpanded_token_ids"], skip_special_tokens=False)
    assert f"user\n{QWEN_AUDIO}<|im_end|>" in text


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        ({"imgae": IMAGE}, "image", "did you mean 'image'"),
        ({"prompt": "Hi"}, "image", "data has no image"),
        ({"image": IMAGE, "prompt": 3}, "image", "data.prompt must be a string"),
        (SPOKEN_WAV, "audio", "this model takes image items"),
    ],
)
def test_bad_data_for_a_built_in_format_is_refused(data, name, message):
    with pytest.raises(InputError, match=f"the '{name}' plugin.*{message}"):
        family("llava").preprocess(data_prompt(data, name))
