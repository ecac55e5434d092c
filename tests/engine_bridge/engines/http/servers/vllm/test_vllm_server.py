"""The real vLLM server with a tiny text model, and transformers as the reference."""

import re
import time

import pytest

from promptwire import Bridge, EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.http.servers.vllm.probe import VLLM_SERVER
from promptwire.testing.conformance import EngineConformance, save_lora_adapter
from support.models import GPT2

pytestmark = pytest.mark.engines

KEY = "sk-vllm-test-key"
GREEDY = SamplingParams(temperature=0, max_tokens=6)
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def server(run_vllm, tiny_model, tmp_path_factory):
    adapter = save_lora_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))
    with run_vllm(
        tiny_model,
        *("--max-model-len", "1024", "--served-model-name", "an-alias", "--api-key", KEY),
        *("--enable-prompt-embeds", "--enable-prompt-tokens-details", "--max-logprobs", "24"),
        *("--enable-lora", "--lora-modules", f"tuned={adapter}", "--max-num-seqs", "16"),
        # On a CPU, a request with no adapter gets the last slot's, so that slot has to be empty.
        *("--max-loras", "2"),
        # By default JSON may have any number of blanks, and random weights write nothing else.
        *("--structured-outputs-config", '{"backend": "guidance", "disable_any_whitespace": true}'),
        # Defaults that would change every reply, if a request left any field out.
        *("--override-generation-config", '{"top_k": 1, "repetition_penalty": 2.0}'),
    ) as server:
        yield server


@pytest.fixture(scope="module")
def bridge(server, tiny_model):
    with Bridge(tiny_model, engine=server.url, engine_options={"api_key": KEY}) as bridge:
        yield bridge


class TestConformance(EngineConformance):
    @pytest.fixture
    def lora_adapter(self):
        return "tuned"

    def test_a_repetition_penalty_does_not_count_embedding_rows(self, bridge):
        """The server would count an earlier request's ids there, and no declaration can say so."""
        prompt = {"prompt_embeds": bridge.embed(PROMPT)}
        with pytest.raises(UnsupportedError, match="repetition_penalty to prompt_embeds"):
            bridge.complete(prompt, GREEDY.replace(repetition_penalty=2))


def test_the_servers_flags_are_found_at_connection(bridge):
    assert bridge.capabilities.features == VLLM_SERVER.features - {
        "image",
        "update_weights",
        "sleep",
        "reset_cache",
    }
    assert bridge.capabilities.parameters == VLLM_SERVER.parameters
    assert (bridge.capabilities.max_model_len, bridge.capabilities.max_logprobs) == (1024, 24)


def test_what_needs_another_flag_is_refused_by_its_name(bridge, server, tiny_model):
    for call in (lambda: bridge.update_weights(tiny_model), bridge.sleep, bridge.reset_cache):
        with pytest.raises(UnsupportedError, match="VLLM_SERVER_DEV_MODE=1"):
            call()
    options = {"engine_options": {"api_key": KEY}, "logprobs_mode": "processed"}
    with pytest.raises(UnsupportedError, match="--logprobs-mode processed_logprobs"):
        Bridge(bridge.preprocessor, engine=server.url, **options)


def test_only_allowed_ids_are_sampled_and_their_logprobs_stay_raw(bridge, raw_logprobs):
    result = bridge.complete(PROMPT, GREEDY.replace(allowed_token_ids=[70, 80, 90], logprobs=0))
    rows = raw_logprobs(result.prompt_token_ids + result.token_ids)[-7:-1, [70, 80, 90]]
    assert result.token_ids == [70 + 10 * i for i in rows.argmax(-1).tolist()]
    assert result.logprobs == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("length", [5, 1021], ids=["short", "fills the context"])
def test_loglikelihoods_are_those_of_a_forward_pass(bridge, raw_logprobs, length):
    context = list(range(1000, 1000 + length))
    best = bridge.complete(context, GREEDY.replace(max_tokens=3, ignore_eos=True)).token_ids
    choices = [best, best[:1], [7], [best[0], 7], [7, 8, 9]]
    # With --enable-lora on a CPU, vLLM 0.32 dies of a batch with two requests for prompt logprobs.
    scores = bridge.loglikelihood(context, choices[:3])
    scores += [bridge.loglikelihood(context, [ids])[0] for ids in choices[3:]]
    assert [score.is_greedy for score in scores] == [True, True, False, False, False]
    for ids, score in zip(choices, scores, strict=True):
        rows = raw_logprobs(context + ids)[length - 1 : -1]
        assert score.logprob == pytest.approx(rows[range(len(ids)), ids].sum().item(), abs=3e-3)


def test_a_salt_of_any_form_has_a_cache_of_its_own(bridge):
    salts = ["me@example.org/a\\b塩\0" * 20 + last for last in "xy"]
    cached = []
    for salt in [*salts, *salts]:
        prompt = {"prompt_token_ids": list(range(1000, 1140)), "cache_salt": salt}
        cached.append((bridge.complete(prompt, GREEDY.replace(max_tokens=1))).cached_tokens)
    assert cached[:2] == [0, 0]
    assert all(count > 0 for count in cached[2:])


@pytest.mark.parametrize("max_tokens", [1, 4])
def test_prompt_logprobs_come_with_a_reply_of_any_length(bridge, raw_logprobs, max_tokens):
    result = bridge.complete(PROMPT, GREEDY.replace(max_tokens=max_tokens, prompt_logprobs=2))
    ids = result.prompt_token_ids
    rows = raw_logprobs(ids)[:-1]
    assert len(result.token_ids) == max_tokens
    assert result.prompt_logprobs[1:] == pytest.approx(
        [row[token].item() for row, token in zip(rows, ids[1:], strict=True)], abs=1e-3
    )
    assert [list(top) for top in result.prompt_top_logprobs[1:]] == rows.topk(2).indices.tolist()


def test_ids_and_rows_mix_in_a_session(bridge, raw_logprobs, pre):
    session = bridge.session()
    first = session.complete({"prompt_embeds": bridge.embed(PROMPT)}, GREEDY)
    second = session.complete(" And of Spain?", GREEDY)
    ids = pre.token_ids(PROMPT) + first.token_ids + pre.token_ids(" And of Spain?")
    rows = raw_logprobs(ids + second.token_ids)[len(ids) - 1 : -1]
    assert second.token_ids == rows.argmax(-1).tolist()


def test_a_bad_word_is_banned_also_in_the_spelling_that_the_server_would_miss(bridge, pre):
    (spaced,) = pre.token_ids(" Lisbon")
    assert len(pre.token_ids("Lisbon")) > 1
    params = GREEDY.replace(max_tokens=1, logit_bias={spaced: 50})
    assert (bridge.complete(PROMPT, params)).token_ids == [spaced]
    banned = bridge.complete(PROMPT, params.replace(bad_words=["Lisbon"]))
    assert banned.token_ids == bridge.complete(PROMPT, GREEDY).token_ids[:1] != [spaced]


def test_a_request_that_the_server_refuses_leaves_it_running(bridge):
    with pytest.raises(InputError, match="error 400"):
        bridge.complete(PROMPT, GREEDY.replace(structured_outputs={"regex": "(a"}))
    with pytest.raises(InputError, match="serves only the adapters 'tuned'"):
        bridge.complete(PROMPT, GREEDY.replace(lora_adapter="an-alias"))
    with pytest.raises(UnsupportedError, match="temperature"):
        bridge.complete(PROMPT, GREEDY.replace(temperature=0.001))
    assert len(bridge.complete(PROMPT, GREEDY).token_ids) == 6


def test_leaving_early_aborts_the_request(bridge, server):
    import httpx

    def metric(client, name):
        text = (client.get(f"{server.url}/metrics")).text
        return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)$", text, re.M)[1])

    with httpx.Client(timeout=60) as client:
        before = metric(client, "generation_tokens_total")
        stream = bridge.generate("Once", GREEDY.replace(max_tokens=1000, ignore_eos=True))
        next(stream)
        stream.close()
        time.sleep(1)
        # Had it gone on, it would make a token beside each of these.
        settled = metric(client, "generation_tokens_total")
        bridge.complete(PROMPT, GREEDY.replace(max_tokens=20, ignore_eos=True))
        after = metric(client, "generation_tokens_total")
    assert settled - before < 500
    assert after - settled < 30


def test_a_session_that_sglang_saved_goes_on_with_the_same_ids(bridge, hand_over_session):
    if "SGLang server" not in hand_over_session(bridge):
        pytest.skip("the tests of SGLang's server, which save the session, did not run first")


def test_a_wrong_key_is_refused_at_connection(server, bridge):
    with pytest.raises(EngineError, match="401.*api_key"):
        Bridge(bridge.preprocessor, engine=server.url, engine_options={"api_key": "sk-wrong"})


def test_another_model_is_refused_at_connection(server):
    with pytest.raises(
        EngineError, match="serves 'an-alias', 'tuned', not 'openai-community/gpt2'"
    ):
        Bridge(GPT2, engine=server.url, engine_options={"api_key": KEY}).start()
    options = {"api_key": KEY, "served_model_name": "an-alias"}
    with pytest.raises(EngineError, match="tokenizer.*is not that of"):
        Bridge(GPT2, engine=server.url, engine_options=options).start()
