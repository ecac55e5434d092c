"""The real llama.cpp server, with transformers as the reference."""

import time

import pytest

from promptwire import Bridge, EngineError, SamplingParams, UnsupportedError
from promptwire.testing.conformance import EngineConformance
from support.batches import assert_runs_a_file
from support.models import GPT2

pytestmark = pytest.mark.engines

KEY = "sk-llama-test-key"
GREEDY = SamplingParams(temperature=0, max_tokens=8)
# Each of these emoji is three ids, of which two end inside the character.
EMOJI = "I love it 😀😀😀😀😀😀"
# Defaults that would change every reply, if a request left any field out.
SLANTED = ("--top-k", "1", "--repeat-penalty", "2", "--presence-penalty", "2", "--mirostat", "2")


@pytest.fixture(scope="module")
def server(run_llama_cpp):
    with run_llama_cpp("--ctx-size", "1024", "--parallel", "4", "--api-key", KEY, *SLANTED) as one:
        yield one


@pytest.fixture(scope="module")
def bridge(server, pre):
    with Bridge(pre, engine=server.url, engine_options={"api_key": KEY}) as bridge:
        yield bridge


class TestConformance(EngineConformance):
    pass


def rows_for(result, raw_logprobs):
    """The reference distribution at each position of the reply."""
    return raw_logprobs(result.prompt_token_ids + result.token_ids)[
        len(result.prompt_token_ids) - 1 : -1
    ]


def test_the_length_limit_is_that_of_one_slot(bridge):
    assert bridge.capabilities.name == "llama.cpp server"
    assert bridge.capabilities.max_model_len == 256


def test_a_batch_file_runs(bridge, tmp_path):
    assert_runs_a_file(bridge, tmp_path)


def test_a_reply_runs_to_the_very_end_of_the_context(bridge):
    params = GREEDY.replace(max_tokens=None, ignore_eos=True)
    result = bridge.complete([100, 200] * 126, params)
    assert (len(result.token_ids), result.finish_reason) == (4, "length")


@pytest.mark.parametrize("cut", [0, 1], ids=["whole prompt", "prompt ends in a character"])
def test_ids_that_end_inside_a_character_arrive_with_their_logprobs(bridge, pre, raw_logprobs, cut):
    prompt = pre.token_ids(EMOJI)[: -cut or None]
    result = bridge.complete(prompt, GREEDY.replace(logprobs=2))
    rows = rows_for(result, raw_logprobs)
    assert "😀😀" in result.text
    assert result.token_ids == rows.argmax(-1).tolist()
    assert result.logprobs == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
    assert [list(top) for top in result.top_logprobs] == rows.topk(2).indices.tolist()


def test_an_unlikely_id_inside_a_character_gets_its_raw_logprob(bridge, pre, raw_logprobs):
    lead_byte = pre.tokenizer.convert_tokens_to_ids("é")  # The byte 0xE9.
    params = GREEDY.replace(max_tokens=2, logprobs=0, logit_bias={lead_byte: 100})
    result = bridge.complete("The capital of France is", params)
    assert result.token_ids == [lead_byte] * 2
    expected = rows_for(result, raw_logprobs)[:, lead_byte].tolist()
    assert result.logprobs == pytest.approx(expected, abs=1e-2)


def test_processed_logprobs_are_refused_since_the_server_omits_some(server, pre):
    import httpx

    body = {"prompt": pre.token_ids(EMOJI), "n_predict": 3, "temperature": 0, "mirostat": 0}
    body |= {
        "n_probs": 1,
        "post_sampling_probs": True,
        "return_tokens": True,
        "samplers": ["top_k"],
    }
    headers = {"Authorization": f"Bearer {KEY}"}
    reply = httpx.post(f"{server.url}/completion", json=body, headers=headers, timeout=60).json()
    assert len(reply["completion_probabilities"]) < len(reply["tokens"]) == 3
    with pytest.raises(UnsupportedError, match="processed logprobs.*UTF-8"):
        Bridge(pre, engine=server.url, engine_options={"api_key": KEY}, logprobs_mode="processed")


def test_only_allowed_ids_are_sampled_and_one_id_can_be_scored(bridge, pre, raw_logprobs):
    prompt, allowed = "The capital of France is", pre.token_ids(" Rome Berlin Madrid")
    result = bridge.complete(prompt, GREEDY.replace(max_tokens=3, allowed_token_ids=allowed))
    rows = rows_for(result, raw_logprobs)
    assert result.token_ids == [allowed[i] for i in rows[:, allowed].argmax(-1)]
    paris, rome = bridge.loglikelihood(prompt, [" Paris", " Rome"])
    assert (paris.is_greedy, rome.is_greedy) == (True, False)
    assert rome.logprob == pytest.approx(rows[0, allowed[0]].item(), abs=1e-3)


def test_ids_inside_a_character_are_sampled_as_often_as_the_model_says(bridge, pre, raw_logprobs):
    best = raw_logprobs(pre.token_ids(EMOJI))[-1].topk(2)
    share = best.values.softmax(-1)[0].item()
    assert pre.decode([best.indices[0].item()]) == "\ufffd" and 0.5 < share < 0.7
    result = bridge.complete(EMOJI, SamplingParams(n=100, max_tokens=1, top_k=2, seed=0))
    seen = sum(output.token_ids == [best.indices[0].item()] for output in result.outputs) / 100
    # Sampling afresh for each withheld id would give the share's square, 0.24 less.
    assert seen == pytest.approx(share, abs=0.12)


def test_a_reply_goes_on_past_the_servers_own_end_token(bridge, pre):
    end = pre.tokenizer.eos_token_id
    params = GREEDY.replace(max_tokens=3, ignore_eos=True, logit_bias={end: 100})
    assert (bridge.complete("Hello", params)).token_ids == [end] * 3


def test_repeat_last_n_narrows_the_repetition_penalty(bridge, raw_logprobs):
    prompt = "one two three one two three one two three one two"
    replies = []
    for window in (1, 64):
        params = GREEDY.replace(
            max_tokens=1, repetition_penalty=50, extra_args={"repeat_last_n": window}
        )
        replies.append((bridge.complete(prompt, params)).text)
    assert replies[0] == " three" and replies[1].strip() not in prompt.split()


def test_leaving_early_frees_the_slot(bridge, server):
    import httpx

    stream = bridge.generate("Once", GREEDY.replace(max_tokens=200, ignore_eos=True))
    next(stream)
    stream.close()
    with httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as client:
        for _ in range(100):
            slots = (client.get(f"{server.url}/slots")).json()
            if not any(slot["is_processing"] for slot in slots):
                break
            time.sleep(0.1)
    assert not any(slot["is_processing"] for slot in slots)
    assert all(token["n_decoded"] < 100 for slot in slots for token in slot.get("next_token", []))


def test_a_wrong_key_is_refused_at_connection(server, pre):
    with pytest.raises(EngineError, match="401.*api_key") as caught:
        Bridge(pre, engine=server.url, engine_options={"api_key": "sk-wrong"}).start()
    assert "sk-wrong" not in str(caught.value)


def test_another_model_is_refused_at_connection(server):
    name = "SmolLM2-135M-Instruct-F32.gguf"
    options = {"api_key": KEY, "served_model_name": name}
    with pytest.raises(EngineError, match="vocabulary size of 49152.*50257"):
        Bridge(GPT2, engine=server.url, engine_options=options).start()


def test_a_session_on_a_router_moves_with_the_same_ids_when_the_router_is_killed(
    bridge, server, run_llama_cpp, pre, raw_logprobs
):
    import psutil

    with run_llama_cpp("--ctx-size", "256", "--parallel", "1", router=True) as doomed:
        urls = [doomed.url, server.url]
        with Bridge(pre, engine=urls, engine_options={"api_key": KEY}) as both:
            session = both.session()
            first = session.complete("The capital of Peru is", GREEDY)
            assert "launch_slot" in doomed.log.read_text()
            for child in psutil.Process(doomed.process.pid).children():
                child.kill()
            doomed.process.kill()
            doomed.process.wait()
            second = session.complete(" And of Chile?", GREEDY)
    earlier = first.prompt_token_ids + first.token_ids
    assert first.token_ids == rows_for(first, raw_logprobs).argmax(-1).tolist()
    assert second.prompt_token_ids[: len(earlier)] == earlier
    assert second.token_ids == rows_for(second, raw_logprobs).argmax(-1).tolist()
