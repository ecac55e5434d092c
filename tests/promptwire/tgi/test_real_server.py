"""`promptwire serve` on a tiny random model, through huggingface_hub's own clients."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter

import httpx
import jsonschema
import pytest
from huggingface_hub import (
    AsyncInferenceClient,
    InferenceClient,
    TextGenerationOutput,
    TextGenerationStreamOutput,
)
from huggingface_hub.errors import OverloadedError, ValidationError

from support.tgi import conforms, events
from support.tiny import save_tiny_llama

pytestmark = pytest.mark.slow

PROMPT = "The capital of France is"
KEY = "test-key"
COMMAND = [sys.executable, "-m", "promptwire", "serve", "--port", "0"]
FLAGS = ["--engine", "transformers", "--cpu", "--dtype", "f32", "--api-key", KEY]
# Digits alone match, so no end token can come before the limit does.
ENDLESS = {"grammar": {"type": "regex", "value": "[0-9]{5000}"}, "max_new_tokens": 4000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(folder):
    command = [*COMMAND, "--model", folder, *FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            found = re.fullmatch(r"Serving \S+ on transformers at (http://127.0.0.1:\d+)\n", line)
            assert found, line
            process.url = found[1]
            yield process
        finally:
            process.kill()


@pytest.fixture
def client(server):
    with InferenceClient(server.url, api_key=KEY, timeout=300) as client:
        yield client


@pytest.fixture
def http(server):
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=300) as http:
        yield http


@pytest.fixture(scope="module")
def model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@pytest.fixture(scope="module")
def greedy(model, reference_tokenizer):
    def greedy(text, **options):
        prompt = reference_tokenizer(text, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False, **options)
        return ids[0, prompt.input_ids.shape[1] :].tolist()

    return greedy


@pytest.fixture(scope="module")
def words(greedy, reference_tokenizer):
    """The texts of the first two tokens of the greedy reply to PROMPT."""
    return [reference_tokenizer.decode([token]) for token in greedy(PROMPT)[:2]]


def ids_of(response):
    return [token.id for token in response.details.tokens]


def test_details_are_the_models_own_ids_and_logprobs(client, model, greedy, reference_tokenizer):
    import torch

    response = client.text_generation(
        PROMPT, max_new_tokens=6, details=True, decoder_input_details=True, top_n_tokens=3
    )
    assert ids_of(response) == greedy(PROMPT)
    assert response.generated_text == reference_tokenizer.decode(ids_of(response))
    assert response.details.finish_reason == "length"

    tokens = response.details.prefill + response.details.tokens
    ids = torch.tensor([token.id for token in tokens])
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, ids[1:, None]).flatten().tolist()
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected, abs=1e-3)
    tops = [[token["id"] for token in top] for top in response.details.top_tokens]
    assert tops == logprobs[-6:].topk(3).indices.tolist()


def test_a_stream_ends_with_its_stop_sequence(client, words):
    across_tokens = words[0][-2:] + words[1]
    assert list(client.text_generation(PROMPT, stream=True, stop=[across_tokens])) == words
    *_, last = client.text_generation(PROMPT, stream=True, details=True, stop=words[1:])
    assert (last.generated_text, last.details.finish_reason) == ("".join(words), "stop_sequence")


def test_best_of_reports_seeds_that_give_its_sequences_again(client):
    options = {"max_new_tokens": 4, "temperature": 1.5, "typical_p": 0.95, "details": True}
    best = client.text_generation("Once", best_of=2, **options)
    (other,) = best.details.best_of_sequences

    def mean(tokens):
        return sum(token.logprob for token in tokens) / len(tokens)

    assert mean(best.details.tokens) >= mean(other.tokens)
    again = client.text_generation("Once", seed=other.seed, **options)
    assert (again.generated_text, again.details.seed) == (other.generated_text, other.seed)


def test_truncate_and_watermark_give_the_ids_of_model_generate(client, greedy):
    from transformers import WatermarkingConfig

    options = {"max_new_tokens": 6, "details": True}
    plain = ids_of(client.text_generation("Forget it all.Once upon", truncate=2, **options))
    marked = ids_of(client.text_generation("Once upon", watermark=True, **options))
    assert plain == greedy("Once upon")
    assert marked == greedy("Once upon", watermarking_config=WatermarkingConfig())
    assert marked != plain


async def test_the_async_client_gets_grammars_streams_seeds_and_errors(server, words):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    async with AsyncInferenceClient(server.url, api_key=KEY, timeout=300) as client:
        ask = client.text_generation
        sampled = {"max_new_tokens": 5, "temperature": 1.5, "details": True}
        form, digits, best, first, second, other = await asyncio.gather(
            ask(PROMPT, grammar={"type": "json", "value": schema}, max_new_tokens=40),
            ask(PROMPT, grammar={"type": "regex", "value": r"[0-9]{3}"}),
            ask(
                PROMPT, best_of=2, truncate=3, watermark=True, decoder_input_details=True, **sampled
            ),
            *(ask("Once", seed=seed, **sampled) for seed in (1, 1, 2)),
        )
        jsonschema.validate(json.loads(form), schema)
        assert re.fullmatch("[0-9]{3}", digits)
        assert (len(best.details.best_of_sequences), len(best.details.prefill)) == (1, 3)
        assert ids_of(first) == ids_of(second) != ids_of(other)
        stream = await ask(PROMPT, stream=True, details=True, stop=words[1:])
        assert [event.token.text async for event in stream] == words
        with pytest.raises(ValidationError, match="top_k is 0"):
            await ask(PROMPT, top_k=0)


def test_a_grammar_is_followed_and_a_broken_one_is_a_validation_error(client):
    answer = client.text_generation(PROMPT, grammar={"type": "regex", "value": " (Rome|Oslo)"})
    assert answer in (" Rome", " Oslo")
    with pytest.raises(ValidationError):
        client.text_generation(PROMPT, grammar={"type": "regex", "value": "("})
    with pytest.raises(ValidationError):
        list(client.text_generation(PROMPT, grammar={"type": "regex", "value": "("}, stream=True))


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 5e-324},
        {"temperature": 1e308, "seed": 2**64 - 1, "top_k": 2**31 - 1},
        {"top_p": 5e-324, "typical_p": 5e-324},
        {"repetition_penalty": 5e-324, "do_sample": True},
        {"repetition_penalty": 1e308, "do_sample": True},
    ],
    ids=str,
)
def test_a_value_at_the_edge_of_its_range_gets_an_answer(http, parameters):
    parameters = parameters | {"max_new_tokens": 1, "details": True}
    response = http.post("/generate", json={"inputs": PROMPT, "parameters": parameters})
    assert response.status_code == 200, response.text
    assert response.json()["details"]["generated_tokens"] == 1


def test_responses_have_tgis_own_types(http):
    parameters = {"max_new_tokens": 2, "details": True, "top_n_tokens": 2, "do_sample": True}
    request = {"inputs": PROMPT, "parameters": parameters}
    for event in events(http.post("/generate_stream", json=request)):
        conforms(event, TextGenerationStreamOutput)
    assert event["details"]["input_length"] == 5
    parameters |= {"best_of": 2, "decoder_input_details": True}
    response = conforms(http.post("/generate", json=request).json(), TextGenerationOutput)
    assert response["details"]["best_of_sequences"][0]["top_tokens"]


async def test_200_clients_at_once_each_get_an_answer_or_a_429(server, http, words):
    async def ask(client):
        try:
            return await client.text_generation(PROMPT, max_new_tokens=2)
        except OverloadedError as error:
            return error.__cause__.response.status_code

    # A client's pool holds 100 connections, so four of them keep all 200 open at once.
    clients = [AsyncInferenceClient(server.url, api_key=KEY, timeout=300) for _ in range(4)]
    try:
        outcomes = Counter(await asyncio.gather(*(ask(client) for client in clients * 50)))
    finally:
        await asyncio.gather(*(client.close() for client in clients))
    assert outcomes.keys() <= {"".join(words), 429}
    assert outcomes["".join(words)] >= 128
    assert http.get("/health").status_code == 200
    assert "tgi_batch_current_size 0.0" in http.get("/metrics").text


def test_a_client_that_hangs_up_ends_its_request(http):
    request = {"inputs": PROMPT, "parameters": ENDLESS}
    with http.stream("POST", "/generate_stream", json=request) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data:")
        assert "tgi_batch_current_size 1.0" in http.get("/metrics").text
    # The failure is counted last, once the request has ended.
    deadline = time.monotonic() + 60
    while 'err="cancelled"' not in (metrics := http.get("/metrics").text):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert "tgi_batch_current_size 0.0" in metrics
    assert 'tgi_request_failure{err="cancelled"} 1.0' in metrics


def test_sigterm_lets_a_running_request_finish_and_then_exits_cleanly(server, client):
    # This one ends the server, so it is the last.
    options = ENDLESS | {"max_new_tokens": 200}
    stream = iter(client.text_generation(PROMPT, stream=True, details=True, **options))
    next(stream)
    server.send_signal(signal.SIGTERM)
    *_, last = stream
    assert last.details.generated_tokens == 200
    assert server.wait(120) == 0
    assert server.stderr.read() == ""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
