"""The record file. The reference is the sessions that wrote it, and transformers for media."""

import base64
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch

from promptwire import InputError, InputPreprocessor
from promptwire.server import load_trajectories
from support.chat_templates import assistant, user
from support.media import draw_shape
from support.openai_server import serve_openai
from support.tiny_media import save_tiny_gemma3, save_tiny_llava

SAMPLE = Path(__file__).parents[3] / "data" / "trajectories-v1.jsonl"
HI = [user("Hi")]


def described(trajectories):
    return [(t.messages, t.tools, t.cache_salt, t.training_examples()) for t in trajectories]


async def test_the_file_loads_as_the_trajectories_in_memory(pre, tmp_path):
    path = tmp_path / "turns.jsonl"
    async with serve_openai(pre, ["Ünï 🦜", "B", "C", "D"], record=path) as server:
        await server.chat(HI)
        await server.bridge.update_weights([("weight", torch.zeros(1))], version="step-1")
        second = [*HI, assistant("Ünï 🦜"), user("2")]
        await server.chat(second)
        async for chunk in await server.chat(second, stream=True):
            if chunk.choices[0].finish_reason:
                assert len(load_trajectories(path)) == 2
        await server.chat(HI, extra_body={"cache_salt": "tenant"})
    loaded = load_trajectories(path)
    assert described(loaded) == described(server.trajectories())
    assert loaded[0].training_examples()[0].policy_versions.count("step-1") == 2


async def test_each_line_has_only_its_own_turn(pre, tmp_path):
    path, messages = tmp_path / "turns.jsonl", []
    async with serve_openai(pre, "Yes.", record=path) as server:
        for _ in range(12):
            messages += [user("Go on.")]
            messages += [(await server.chat(messages)).choices[0].message]
    _, second, *_, last = path.read_text().splitlines()
    assert len(last) < 1.1 * len(second)


@pytest.mark.parametrize(
    "save", [save_tiny_llava, pytest.param(save_tiny_gemma3, marks=pytest.mark.slow)]
)
async def test_images_load_back_as_the_processors_tensors(tmp_path, save):
    from transformers import AutoProcessor

    def showing(image):
        image.save(buffer := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        return user(
            [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a"}]
        )

    folder, path = save(tmp_path / "model"), tmp_path / "turns.jsonl"
    pre, messages = InputPreprocessor.from_pretrained(folder), []
    images = [draw_shape("red"), draw_shape("blue")]
    async with serve_openai(pre, "a", record=path) as server:
        for message in user("a"), showing(images[0]), user("a"), showing(images[1]):
            messages += [message]
            messages += [(await server.chat(messages)).choices[0].message]
        await server.chat(messages[:5])
    loaded = load_trajectories(path, pre)
    assert described(loaded) == described(server.trajectories())
    expected = AutoProcessor.from_pretrained(folder).image_processor(images, return_tensors="pt")
    for trajectory, count in zip(loaded, (2, 1), strict=True):
        pixels = trajectory.training_examples()[0].mm_kwargs["pixel_values"]
        torch.testing.assert_close(pixels, expected["pixel_values"][:count])
    with pytest.raises(InputError, match="pass the model's preprocessor"):
        load_trajectories(path)[0].training_examples()


def test_a_file_of_version_1_opens(pre, reference_tokenizer):
    first, retry = load_trajectories(SAMPLE, pre)
    texts = [message["content"] for message in first.messages]
    assert texts == ["The capital of France?", "Paris.", "And of Spain?", "Madrid."]
    assert (retry.messages[-1]["content"], retry.cache_salt) == ("Sevilla, olé.", "tenant")
    (example,) = first.training_examples()
    # The template writes a newline after the end token, which the model never sampled.
    whole = reference_tokenizer.apply_chat_template(first.messages)["input_ids"]
    assert example.token_ids == whole[:-1]
    columns = example.token_ids, example.logprobs, example.policy_versions, example.message_index
    trained = [row for *row, on in zip(*columns, example.loss_mask, strict=True) if on]
    assert trained == [
        [token, -1.0, version, index]
        for text, version, index in (("Paris.", None, 1), ("Madrid.", "step-1", 3))
        for token in reference_tokenizer.encode(text + "<|im_end|>")
    ]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("ascii", "\r")]
)
def test_a_file_that_an_editor_saved_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(SAMPLE.read_text().strip().replace("\n", newline).encode(encoding))
    assert described(load_trajectories(path)) == described(load_trajectories(SAMPLE))


@pytest.mark.parametrize("kept", [5, 300])
async def test_a_torn_last_line_is_skipped_and_a_restart_replaces_it(pre, tmp_path, kept):
    path = tmp_path / "turns.jsonl"
    *whole, last = SAMPLE.read_text().splitlines(keepends=True)
    path.write_text("".join(whole) + last[:kept])
    with pytest.warns(UserWarning, match="line 3 is cut short"):
        assert len(load_trajectories(path)) == 1
    async with serve_openai(pre, "New", record=path) as server:
        await server.chat(HI)
        with pytest.raises(InputError, match="another server is recording"):
            async with serve_openai(pre, "New", record=path):
                pass
    assert [t.messages[-1]["content"] for t in load_trajectories(path)] == ["Madrid.", "New"]


async def test_another_kind_of_file_is_not_appended_to(pre, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "Hi"}')
    with pytest.raises(InputError, match="holds no recorded trajectories"):
        async with serve_openai(pre, "Hi", record=path):
            pass
    assert path.read_text() == '{"prompt": "Hi"}'


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "it has format version 2"),
        ({"format": None}, "this is no recorded turn"),
        ({"parent": "lost"}, "the turn that it continues is on no earlier line"),
        ({"parent": None}, "it was recorded with the tokenizer of"),
        ({"logprobs": []}, "logprobs has 0 entries"),
        ({"token_ids": "1 2"}, "token_ids"),
    ],
)
def test_a_damaged_line_is_named(pre, tmp_path, change, message):
    lines = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    lines[1] |= change
    path = tmp_path / "turns.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InputError, match=f"turns.jsonl, line 2: {message}"):
        load_trajectories(path, pre)


@pytest.mark.slow
def test_a_killed_server_has_lost_no_answered_turn_of_a_real_model(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    path, messages, replies = tmp_path / "turns.jsonl", [], []
    flags = ["--model", tiny_model, "--engine", "transformers", "--cpu", "--dtype", "f32"]
    command = [sys.executable, "-m", "promptwire", "serve", "--port", "0", "--record", path, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0]
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http) as client:
                for seed in range(3):
                    messages += [user("Go on.")]
                    fields = {
                        "max_tokens": 8,
                        "seed": seed,
                        "extra_body": {"return_token_ids": True},
                    }
                    answer = client.chat.completions.create(model="a", messages=messages, **fields)
                    messages += [answer.choices[0].message]
                    replies += answer.choices[0].token_ids
        finally:
            process.kill()

    (trajectory,) = load_trajectories(path)
    (example,) = trajectory.training_examples()
    ids, mask = torch.tensor(example.token_ids), torch.tensor(example.loss_mask)
    assert ids[mask].tolist() == replies
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1)
    expected = scores.gather(1, ids[1:, None])[:, 0] * mask[1:]
    torch.testing.assert_close(torch.tensor(example.logprobs[1:]), expected, atol=1e-3, rtol=0)
