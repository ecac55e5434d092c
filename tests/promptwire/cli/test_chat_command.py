import contextlib
import io
import sys

import pytest

from promptwire import Bridge, EngineError
from promptwire._cli import chat, main
from promptwire._cli.options import ModelOptions
from promptwire.testing import ScriptedEngine
from support.chat_templates import assistant, user


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(pre, capsys, monkeypatch):
    def run(typed, replies, *arguments, terminal=False, status=0):
        """Standard output, standard error, and the ids of each request."""
        engine = ScriptedEngine(replies)
        opened = contextlib.contextmanager(lambda _: (yield from opening(engine)))
        monkeypatch.setattr(ModelOptions, "bridge", opened)
        data = typed if isinstance(typed, bytes) else typed.encode()
        piped = io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)))
        monkeypatch.setattr(sys, "stdin", Terminal(typed) if terminal else piped)
        with pytest.raises(SystemExit) as end:
            main(["chat", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert end.value.code == status, err
        return out, err, [request.inputs["prompt_token_ids"] for request in engine.requests]

    def opening(engine):
        with Bridge(pre, engine=engine) as bridge:
            yield bridge

    return run


@pytest.fixture
def ids_of(reference_tokenizer):
    return lambda *messages: reference_tokenizer.apply_chat_template(
        list(messages), add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize(
    "typed",
    ["Hi\nMore\n", "\ufeffHi\r\n\r\nMore", "Hi\r\nMore\r\n".encode("utf-16"), "Hi\nMore\n/quit\nx"],
)
def test_each_line_is_a_turn_of_one_conversation(run, ids_of, typed):
    out, err, requests = run(typed, ["One", "Two"], "--system", "Be brief.")
    system = {"role": "system", "content": "Be brief."}
    assert (out, err) == ("One\nTwo\n", "")
    assert requests[1] == ids_of(system, user("Hi"), assistant("One"), user("More"))


def test_a_message_may_span_lines_or_start_with_a_slash(run, ids_of):
    assert run("//usr\\\nbin\n", "a")[2] == [ids_of(user("/usr\nbin"))]


def test_undo_retry_and_reset_go_back(run, ids_of):
    _, _, requests = run("a\nb\n/undo\nc\n/retry\nd\n/reset\ne\n", [*"ABCRDE"])
    assert requests[2] == requests[3] == ids_of(user("a"), assistant("A"), user("c"))
    assert requests[4] == ids_of(user("a"), assistant("A"), user("c"), assistant("R"), user("d"))
    assert requests[5] == ids_of(user("e"))


def test_a_saved_conversation_goes_on(run, ids_of, tmp_path):
    path = tmp_path / "my chat.json"
    _, err, requests = run(f"a\n/tokens\n/save {path}\n", "A")
    assert f"{len(requests[0]) + 2} of 8,192 tokens, 2 of them sampled" in err
    assert run("b\n", "B", "--load", path)[2] == [ids_of(user("a"), assistant("A"), user("b"))]


def test_a_reply_that_is_cut_short_says_so(run):
    out, err, _ = run("a\n", "one two three", "-n", 2)
    assert out == "one two\n" and "token limit" in err


def test_at_a_terminal_a_mistake_costs_only_its_turn(run, ids_of, tmp_path):
    (tmp_path / "a.png").write_bytes(b"")
    mistakes = ["/udno", "/undo", "/image", "/image nowhere", f"/image {tmp_path}/a.png", "See?"]
    mistakes += [f"/save {tmp_path}/no/folder.json", "word " * 9000]
    _, err, requests = run("\n".join([*mistakes, "a\n"]), "A", terminal=True)
    assert err.count("error: ") == 7
    assert "did you mean '/undo'" in err and "the limit is" in err
    assert requests == [ids_of(user("a"))]


def test_ctrl_c_drops_the_running_turn(run, ids_of, monkeypatch):
    def interrupted_print(text="", **options):
        if text == " stop":
            raise KeyboardInterrupt
        print(text, **options)

    monkeypatch.setattr(chat, "print", interrupted_print, raising=False)
    out, err, requests = run("a\nb\n", ["Please stop now", "B"], terminal=True)
    assert out == "Please\nB\n" and "interrupted" in err
    assert requests[1] == ids_of(user("b"))


@pytest.mark.parametrize(
    ("typed", "replies", "message"),
    [
        ("/udno\na\n", [], "unknown command"),
        ("/save\n", [], "/save needs a path"),
        ("/reset now\n", [], "/reset takes nothing after it"),
        (b"\xe9\n", [], "not UTF-8"),
        ("a\n", [EngineError("gone")], "gone"),
    ],
)
def test_from_a_pipe_an_error_ends_the_command(run, typed, replies, message):
    _, err, _ = run(typed, replies, status=1)
    assert message in err and err.count("\n") == 1
