import io
import json
import sys

import pytest
import torch

from promptwire import InputPreprocessor, to_json
from promptwire._cli import main
from promptwire._cli.options.model import DEFAULT_MODEL, ModelOptions
from support.chat_templates import assistant, user
from support.media import draw_shape
from support.models import T5
from support.tiny_media import save_tiny_llava

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("I am Zoë."), assistant("Hello."), user("What is <|im_end|>?")]


@pytest.fixture
def inspect(pre, capsys, monkeypatch, tmp_path):
    load = ModelOptions.preprocessor
    monkeypatch.setattr(
        ModelOptions, "preprocessor", lambda self: pre if self.name == DEFAULT_MODEL else load(self)
    )

    def run(*arguments, file=None, status=0):
        if file is not None:
            path = tmp_path / "prompt.json"
            path.write_bytes(file if isinstance(file, bytes) else json.dumps(file).encode())
            arguments = (str(path), *arguments)
        with pytest.raises(SystemExit) as end:
            main(["inspect", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert end.value.code == status, err
        assert err.count("error: ") == (status != 0)
        return json.loads(out) if "--json" in arguments else out or err

    return run


def ids_in(report):
    return [token["id"] for token in report["tokens"]]


def test_the_report_has_the_tokenizers_ids_and_the_whole_text(inspect, reference_tokenizer):
    text = "Héllo 👩‍👩‍👧\n wörld"
    report = inspect("-p", text, "--json")
    assert ids_in(report) == reference_tokenizer.encode(text)
    assert "".join(token["text"] for token in report["tokens"]) == text
    assert (report["length"], report["limit"], report["fits"]) == (len(ids_in(report)), 8192, True)


def test_control_tokens_are_marked_and_spelt_ones_are_not(inspect):
    lines = inspect(file=CHAT).splitlines()
    assert lines[0] == "⟦<|im_start|>⟧│system│↵"
    assert lines[7].replace("│", "") == "What is <|im_end|>?⟦<|im_end|>⟧↵"


def test_chat_flags_build_the_chat(inspect, reference_tokenizer):
    expected = reference_tokenizer.apply_chat_template(
        [SYSTEM, user("Hi")], add_generation_prompt=True, return_dict=False
    )
    assert ids_in(inspect("-p", "Hi", "--system", "Be brief.", "--json")) == expected


@pytest.mark.parametrize(
    "file",
    [
        {"messages": CHAT},
        {"model": "any", "messages": CHAT, "temperature": 0},
        to_json({"messages": CHAT}).encode(),
        json.dumps(CHAT, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CHAT, ensure_ascii=False).encode("utf-16"),
    ],
)
def test_each_form_of_a_file_gives_the_same_report(inspect, file):
    assert inspect("--json", file=file) == inspect("--json", file=CHAT)


def test_text_may_come_from_standard_input(inspect, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\nb\r\n")))
    assert inspect("-p", "-", "--json") == inspect("-p", "a\nb", "--json")


@pytest.mark.parametrize(
    ("side", "offset", "text"), [("left", 0, "one two"), ("right", 3, " four five")]
)
def test_what_truncation_cut_is_shown(inspect, side, offset, text):
    arguments = ("-p", "one two three four five", "--max-length", 3, "--truncate", side)
    assert inspect(*arguments, "--json")["cut"] == [{"offset": offset, "length": 2, "text": text}]
    assert f"⟦cut 2 tokens: {text}⟧" in inspect(*arguments)
    assert "3 of 3 tokens; truncation cut 2" in inspect(*arguments)


def test_a_chats_cut_is_its_whole_oldest_turn(inspect):
    (cut,) = inspect("--max-length", 40, "--truncate", "left", "--json", file=CHAT)["cut"]
    assert cut["text"] == (
        "<|im_start|>user\nI am Zoë.<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n"
    )


def test_a_system_message_between_dropped_turns_is_not_shown_as_cut(inspect):
    chat = [*CHAT[:3], {"role": "system", "content": "Stay polite."}, *CHAT[1:]]
    report = inspect("--max-length", 50, "--truncate", "left", "--json", file=chat)
    assert sum(cut["length"] for cut in report["cut"]) == report["truncated_tokens"]
    assert "polite" not in "".join(cut["text"] for cut in report["cut"])


def test_a_prompt_that_is_too_long_is_shown_and_fails(inspect):
    assert "5 of 3 tokens: 2 too many" in inspect("-p", "a b c d e", "--max-length", 3, status=1)
    report = inspect("--json", file=[7] * 8200, status=1)
    assert (report["length"], report["limit"], report["fits"]) == (8200, 8192, False)


def test_colour_is_off_in_a_pipe_and_text_cannot_steer_the_terminal(inspect):
    assert "\x1b" not in inspect("-p", "\x1b[2J⟦a⟧")
    assert "⟦" not in inspect("-p", "\x1b[2J⟦a⟧")
    coloured = inspect("-p", "\x1b[2J one two", "--color")
    assert "\x1b[48;5;" in coloured and "\x1b[2J" not in coloured


def test_a_media_span_is_marked(inspect, tmp_path):
    folder, path = save_tiny_llava(tmp_path / "llava"), tmp_path / "red.png"
    draw_shape().save(path)
    inputs = InputPreprocessor.from_pretrained(folder).preprocess(
        {"prompt": "<image>Hi", "multi_modal_data": {"image": path}}
    )
    ((offset, length),) = inputs["mm_placeholders"]["image"]
    report = inspect("-m", folder, "--image", path, "-p", "Hi", "--json")
    assert ids_in(report) == inputs["prompt_token_ids"]
    assert report["media"] == [{"modality": "image", "item": 0, "offset": offset, "length": length}]
    assert f"⟦image 0: {length} tokens⟧" in inspect("-m", folder, "--image", path, "--chat")


def test_embeddings_are_shown_as_rows(inspect):
    file = to_json({"prompt_embeds": torch.zeros(3, 576)}).encode()
    assert inspect(file=file).startswith("⟦3 embedding rows⟧")


def test_both_sides_of_an_encoder_decoder_model_are_shown(inspect):
    assert inspect("-m", T5, "-p", "one") == (
        "Encoder:\none│⟦</s>⟧\n\n2 of 512 tokens\n\nDecoder:\n⟦<pad>⟧\n\n1 of 512 tokens\n"
    )


@pytest.mark.parametrize(
    ("arguments", "file", "status", "message"),
    [
        ((), None, 2, "give a prompt"),
        (("-p", "a"), CHAT, 2, "cannot go with"),
        ((), b'{"messages": [}', 1, "line 1, column 15"),
        ((), {"mesages": CHAT}, 1, "did you mean 'messages'"),
        (("missing.json",), None, 2, "missing.json"),
    ],
)
def test_a_mistake_is_one_line(inspect, arguments, file, status, message):
    error = inspect(*arguments, file=file, status=status)
    assert message in error and error.count("\n") == 1


def test_train_on_shows_the_loss_mask(inspect, pre):
    shown = inspect("--train-on", "assistant", file=CHAT)
    assert "istant│↵\n⟦train⟧│Hello│.│⟦<|im_end|>⟧│↵\n⟦/train⟧│⟦<|im_start|>⟧│user" in shown
    assert shown.endswith("; 4 trained on\n")

    chat, cut = [*CHAT, assistant("A token.")], ("--max-length", 36, "--truncate", "left")
    report = inspect("--train-on", "last_assistant", "--json", *cut, file=chat)
    example = pre.training_example({"messages": chat}, max_length=36, truncate="left")
    assert report["cut"]
    assert [token["id"] for token in report["tokens"]] == example.token_ids
    assert [token["loss_mask"] for token in report["tokens"]] == example.loss_mask
    assert [token["message_index"] for token in report["tokens"]] == example.message_index
