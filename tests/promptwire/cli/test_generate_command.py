"""`promptwire generate`, and the options that it shares with the other commands."""

import io
import json
import signal
import socket
import subprocess
import sys

import click
import httpx
import pytest
from click.testing import CliRunner

import promptwire.engine_bridge
from promptwire import Bridge
from promptwire._cli import main
from promptwire._cli.options import model_options
from promptwire.engine_bridge import Capabilities
from promptwire.testing import ScriptedEngine, ScriptedReply

PROMPT = "The capital of France is"
WINDOWED = Capabilities(name="scripted", extra_args=frozenset({"repeat_last_n"}))


@pytest.fixture
def run(capsys, monkeypatch):
    # Set here, so that the command's own defaults for them do not outlive the test.
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run(*arguments, stdin=b"", command="generate"):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as end:
            main([command, *arguments])
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def script(monkeypatch, pre):
    """Put a scripted engine behind the command's bridge."""

    def script(replies=" Paris.", capabilities=WINDOWED):
        engine = ScriptedEngine(replies, capabilities=capabilities)
        monkeypatch.setattr(
            promptwire.engine_bridge, "Bridge", lambda *_, **__: Bridge(pre, engine=engine)
        )
        return engine

    return script


def resolved(*arguments):
    @click.command()
    @model_options
    def command(model):
        return model

    return (
        CliRunner()
        .invoke(command, arguments, standalone_mode=False, catch_exceptions=False)
        .return_value
    )


def test_the_defaults_are_the_gemma_runners(run, script):
    engine = script()
    assert run("-p", PROMPT) == (0, " Paris.\n", "")
    params = engine.requests[0].params
    assert (params.max_tokens, params.temperature, params.seed) == (100, 0.8, 299792458)
    assert (params.repetition_penalty, params.top_p) == (1.1, 1)
    assert params.extra_args == {"repeat_last_n": 64}


def test_each_sampling_flag_reaches_the_engine(run, script):
    engine = script()
    flags = (
        "-n 5 -t 0.5 --top-p 0.7 --top-k 9 --seed 0 --repeat-penalty 2 --repeat-last-n 3 --stop ."
    )
    assert run("-p", PROMPT, *flags.split()) == (0, " Paris\n", "")
    params = engine.requests[0].params
    assert (params.max_tokens, params.temperature, params.top_p, params.top_k) == (5, 0.5, 0.7, 9)
    assert (params.seed, params.repetition_penalty, params.extra_args["repeat_last_n"]) == (0, 2, 3)


def test_without_a_window_the_default_is_dropped_and_a_value_is_refused(run, script):
    plain = Capabilities(name="scripted")
    engine = script(capabilities=plain)
    code, out, err = run("-p", PROMPT)
    assert (code, out) == (0, " Paris.\n")
    assert err.startswith("note: the scripted engine has no window")
    assert engine.requests[0].params.repetition_penalty == 1.1
    for flags in (["--repeat-last-n", "64"], ["--repeat-last-n", "8", "--repeat-penalty", "1"]):
        engine = script(capabilities=plain)
        code, out, err = run("-p", PROMPT, *flags)
        assert (code, out, engine.requests) == (1, "", [])
        assert "drop --repeat-last-n" in err
    script(capabilities=plain)
    assert run("-p", PROMPT, "--repeat-penalty", "1") == (0, " Paris.\n", "")


@pytest.mark.slow
def test_the_window_is_real_on_the_embedded_engine(run, tiny_model, reference_tokenizer):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def expected(window):
        # A penalty below 1 rewards repeats, so the window decides which ids come back.
        ids = reference_tokenizer.encode(PROMPT)
        for _ in range(6):
            with torch.no_grad():
                logits = model(torch.tensor([ids])).logits[0, -1]
            for token in set(ids[-window:]):
                logits[token] *= 100 if logits[token] > 0 else 0.01
            ids.append(int(logits.argmax()))
        return reference_tokenizer.decode(ids[5:]) + "\n"

    assert expected(1) != expected(64)
    for window in (1, 64):
        flags = f"--cpu --dtype f32 -t 0 -n 6 --repeat-penalty 0.01 --repeat-last-n {window}"
        assert run("-p", PROMPT, "-m", tiny_model, *flags.split())[:2] == (0, expected(window))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flags", [[], ["-p", "-"]])
def test_standard_input_is_the_prompt_less_its_last_newline(
    run, script, reference_tokenizer, encoding, flags
):
    engine = script()
    assert run(*flags, stdin="Où\r\nest\r\n".encode(encoding))[0] == 0
    assert engine.requests[0].inputs["prompt_token_ids"] == reference_tokenizer.encode("Où\nest")


def test_chat_applies_the_template(run, script, reference_tokenizer):
    engine = script()
    run("-p", "Hi", "--chat")
    expected = reference_tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True
    )
    assert engine.requests[0].inputs["prompt_token_ids"] == expected["input_ids"]


def test_flags_win_over_a_profile_which_replaces_the_runners_defaults(run, script, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("top_k: 7\nmax_new_tokens: 9\nnum_return_sequences: 2\n")
    engine = script(" Paris.")
    flags = ["--profile", "smollm2", "--profile-config", str(config), "-n", "1"]
    assert run("-p", PROMPT, *flags) == (0, " Paris\n Paris\n", "")
    params = engine.requests[0].params
    assert (params.max_tokens, params.top_k, params.temperature) == (1, 7, 0.2)
    assert (params.repetition_penalty, params.seed) == (1, None)


def test_a_terminal_gets_control_characters_spelt_out_and_a_pipe_gets_them_as_they_are(
    run, script, monkeypatch
):
    script("\x1b[2Jhi")
    assert run("-p", PROMPT)[1] == "\x1b[2Jhi\n"
    script("\x1b[2Jhi")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("-p", PROMPT)[1] == "\\x1b[2Jhi\n"


def test_tracing_writes_a_span_for_the_load_and_each_token(run, script, tmp_path, monkeypatch):
    script()
    monkeypatch.chdir(tmp_path)
    _, _, err = run("-p", PROMPT, "--tracing")
    (file,) = tmp_path.glob("trace-*.json")
    spans = json.loads(file.read_text())["traceEvents"]
    assert [span["name"] for span in spans] == ["load", "first token", "token", "token"]
    assert spans[1]["ts"] == pytest.approx(spans[0]["dur"])
    assert file.name in err


def test_a_failure_keeps_what_came_before_it(run, script):
    script([ScriptedReply(" Paris is", fail_after=1)])
    assert run("-p", PROMPT) == (1, " Paris\n", "error: the scripted reply failed after 1 ids\n")


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ("", b"\n", "standard input is empty"),
        ("", b"caf\xe9", "standard input is not valid UTF-8"),
        ("-p x -t -1", b"", "temperature is -1.0"),
        ("-p x -n many", b"", "'many' is not a valid integer"),
        ("-p x --repeat-last-n -1", b"", "--repeat-last-n is -1"),
        ("-p x --repeat-penalty 0", b"", "--repeat-penalty is 0.0"),
        ("-p x --dtype f8", b"", "unknown --dtype 'f8'"),
        ("-p x --cpu --device mps", b"", "name two devices"),
        ("-p x -m a/b --model-id c/d", b"", "name two models"),
        ("-p x --cpu --use-flash-attn", b"", "needs a CUDA GPU"),
        ("-p x --engine-option eager", b"", "takes KEY=VALUE"),
        ("-p x --engine vlm", b"", "vllm"),
        ("-p x --profile gema", b"", "did you mean 'gemma'"),
    ],
)
def test_an_error_is_one_line_on_standard_error(run, flags, stdin, message):
    code, out, err = run(*flags.split(), stdin=stdin)
    assert (code != 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_serve_names_a_port_that_is_taken_before_it_loads_a_model(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, _, err = run("--port", str(port), "-m", "never/loaded", command="serve")
    assert code == 1
    assert err.startswith(f"error: cannot listen on 127.0.0.1, port {port}: ")


def test_serve_refuses_an_empty_key_rather_than_run_open(run, monkeypatch):
    monkeypatch.setenv("PROMPTWIRE_SERVE_API_KEY", "")
    assert run(command="serve") == (1, "", "error: the API key must not be empty\n")


def test_a_gated_model_says_how_to_get_access(run, monkeypatch):
    from huggingface_hub.errors import GatedRepoError
    from transformers import AutoConfig

    def refuse(name, **options):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise OSError("no access") from GatedRepoError("restricted", response=response)

    monkeypatch.setattr(AutoConfig, "from_pretrained", refuse)
    code, _, err = run("-p", PROMPT, "-m", "gemma-2-2b")
    assert code == 1
    assert "at https://huggingface.co/google/gemma-2-2b, then log in" in err


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("-m gemma-2-2b-it", "google/gemma-2-2b-it"),
        ("-m gemma-3-1b", "google/gemma-3-1b-pt"),
        ("-m codegemma-7b", "google/codegemma-7b"),
        ("-m gemma-2b --model-id me/tuned", "me/tuned"),
        ("-m gemma-7b", "gemma-7b"),
        ("--profile flan-t5", "google/flan-t5-small"),
        ("--profile gemma -m gemma-2-9b", "google/gemma-2-9b"),
    ],
)
def test_a_short_name_stands_for_its_repository_unless_a_folder_has_it(
    flags, name, tmp_path, monkeypatch
):
    (tmp_path / "gemma-7b").mkdir()
    monkeypatch.chdir(tmp_path)
    assert resolved(*flags.split()).name == name


def test_model_flags_become_the_bridges_keywords():
    flags = "--revision v2 --cpu --dtype torch.bfloat16 --max-model-len 99 --engine vllm"
    options = "--engine-option enforce-eager=True --engine-option size=2 --engine-option mode=fast"
    assert resolved(*flags.split(), *options.split()).bridge_keywords() == {
        "revision": "v2",
        "max_model_len": 99,
        "engine": "vllm",
        "dtype": "bfloat16",
        "device": "cpu",
        "engine_options": {"enforce_eager": True, "size": 2, "mode": "fast"},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_text("Zoë:\n{{ messages }}\n", encoding=encoding, newline="\r\n")
    options = resolved("--chat-template", str(path)).preprocessor_options
    assert options == {"chat_template": "Zoë:\n{{ messages }}\n"}


def test_an_engines_name_is_left_for_the_bridge_to_check():
    assert resolved("--engine", "mine").bridge_keywords()["engine"] == "mine"


def test_the_command_imports_no_optional_package_before_it_needs_one():
    code = "import sys, promptwire._cli.generate, promptwire._cli.eval; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "promptwire._config" in modules
    assert not {"pydantic", "pydantic_settings", "yaml", "torch", "transformers"} & set(modules)


def test_flash_attention_is_spelt_each_engines_way(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for engine, options in [
        ("auto", {"attn_implementation": "flash_attention_2"}),
        ("vllm", {"attention_backend": "FLASH_ATTN"}),
    ]:
        model = resolved("--use-flash-attn", "--engine", engine)
        assert model.bridge_options["engine_options"] == options


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("ctrl-c", 130), ("closed pipe", 141)])
def test_the_default_model_streams_and_ends_quietly(ending, code):
    command = [sys.executable, "-m", "promptwire", "generate", "-p", PROMPT, "-t", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell has a background job ignore Ctrl-C, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.read(6) == b" Paris"
            if ending == "ctrl-c":
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
            assert (process.wait(120), process.stderr.read()) == (code, b"")
        finally:
            process.kill()
