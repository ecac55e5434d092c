"""A tiny Llama on real vLLM. The tests share one engine, which the last of them closes."""

import asyncio
import json
import logging
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from promptwire import EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.testing.conformance import EngineConformance, save_lora_adapter
from support.real_vllm import (
    engine_processes,
    llm_of,
    open_requests,
    save_tiny_vllm_llama,
    still_running,
    vllm_bridge,
)

pytestmark = pytest.mark.engines

PROMPT = "The capital of France is"
GREEDY = SamplingParams(temperature=0, max_tokens=3)
MAX_NUM_SEQS = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vllm_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def bridge(model):
    with vllm_bridge(model, {"enable_lora": True, "max_num_seqs": MAX_NUM_SEQS}) as bridge:
        yield bridge


def logprobs_of(bridge, ids):
    model = AutoModelForCausalLM.from_pretrained(bridge.preprocessor.model.name)
    return model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)


def assert_is_greedy(bridge, result):
    assert result.token_ids[0] == logprobs_of(bridge, result.prompt_token_ids)[-1].argmax()


def assert_answers(bridge):
    assert_is_greedy(bridge, bridge.complete(PROMPT, GREEDY))


class TestConformance(EngineConformance):
    pass


def test_it_declares_all_that_a_text_model_can_use(bridge):
    features = {"embeds", "mixed_embeds", "cache_salt", "cached_tokens", "embed", "pin"}
    features |= {"update_weights", "sleep", "reset_cache"}
    assert bridge.capabilities.features == features
    assert bridge.capabilities.max_model_len == 512


def test_options_reach_vllm(bridge):
    assert llm_of(bridge).vllm_config.scheduler_config.max_num_seqs == MAX_NUM_SEQS


def test_only_allowed_ids_are_sampled_and_a_neighbour_is_not_limited(bridge):
    limited = SamplingParams(max_tokens=30, allowed_token_ids=[50, 60, 70], seed=0)
    ours, neighbour = bridge.complete_batch([PROMPT] * 2, [limited, GREEDY])
    assert {50, 60, 70} >= set(ours.token_ids) != {ours.token_ids[0]}
    assert_is_greedy(bridge, neighbour)


@pytest.mark.parametrize("length", [5, 508], ids=["short", "full_context"])
def test_likelihoods_equal_a_forward_pass(bridge, length):
    context = list(range(100, 100 + length))
    best = bridge.complete(context, GREEDY).token_ids
    continuations = [best, best[:1], [*best[:2], 9], [7, 8]]
    results = bridge.loglikelihood(context, continuations)
    assert [result.is_greedy for result in results] == [True, True, False, False]
    for ids, result in zip(continuations, results, strict=True):
        rows = logprobs_of(bridge, context + ids)[length - 1 : -1]
        assert result.logprob == pytest.approx(rows[range(len(ids)), ids].sum().item(), abs=2e-3)


def test_json_has_a_limited_number_of_blanks_in_a_row(bridge):
    (blank,) = bridge.preprocessor.token_ids(" ")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    form = {"json": schema | {"additionalProperties": False}}
    params = GREEDY.replace(max_tokens=200, structured_outputs=form, logit_bias={blank: 100})
    text = bridge.complete(PROMPT, params).text
    assert json.loads(text) == {"a": 1}
    assert " " * 25 not in text


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "(.{0,100}[a-e]){200}"},
        {"regex": "[xy]{3}(.{0,100}[a-e]){200}"},
        {"json": {"type": "array", "minItems": 10**9}},
    ],
    ids=["at_once", "while_masking", "huge"],
)
def test_a_grammar_that_is_too_complex_fails_its_request_alone(bridge, form):
    neighbour = bridge.generate(PROMPT, GREEDY.replace(max_tokens=40, ignore_eos=True))
    ids = list(next(neighbour).token_ids)
    with pytest.raises(InputError, match="structured_outputs"):
        bridge.complete(PROMPT, GREEDY.replace(max_tokens=100, structured_outputs=form))
    assert len(ids + [token for delta in neighbour for token in delta.token_ids]) == 40


@pytest.mark.parametrize("kind", ["plain", "new_pinned", "continued_pinned"])
def test_a_cancel_at_any_turn_of_the_loop_ends_the_request_in_vllm(bridge, kind):
    llm, endless = llm_of(bridge), SamplingParams(max_tokens=500, ignore_eos=True)

    async def cancel_after(turns):
        """Turns are counted from the engine's call, as preprocessing takes any number of them."""
        is_called, engine = asyncio.Event(), bridge.async_bridge._lifecycle.runner.engine
        async with bridge.async_bridge.session(pin=kind != "plain") as session:
            if kind == "continued_pinned":
                await session.complete([5, 6], GREEDY)
            before, generate = session.token_ids, engine.generate
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(engine, "generate", lambda r: is_called.set() or generate(r))
                task = asyncio.create_task(session.complete([7], endless))
                await is_called.wait()
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert (session.token_ids, open_requests(bridge)) == (before, 0)
            # vLLM's process resets its cache only if no request holds any of it.
            await llm.is_paused()
            assert await llm.reset_prefix_cache()

    for turns in [*range(25), 100]:
        bridge.run(asyncio.wait_for(cancel_after(turns), 60))
    assert_answers(bridge)


def test_leaving_a_stream_aborts_its_requests(bridge):
    stream = bridge.generate(PROMPT, SamplingParams(n=2, max_tokens=500, ignore_eos=True))
    next(stream)
    assert open_requests(bridge) == 2
    stream.close()
    assert open_requests(bridge) == 0


def test_min_tokens_does_not_mask_an_end_token_that_is_ignored(bridge):
    end = bridge.preprocessor.tokenizer.eos_token_id
    params = GREEDY.replace(min_tokens=3, ignore_eos=True, logit_bias={end: 100})
    assert bridge.complete(PROMPT, params).token_ids == [end] * 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 2.5}, "temperature is 2.5, but vLLM takes at most 2"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias is 1025"),
        ({"allowed_token_ids": range(1025)}, "allowed_token_ids is 1025"),
        ({"stop_token_ids": range(200)}, "stop ids is 200"),
        ({"bad_words": [f"word{i}" for i in range(65)]}, "bad_words is 130"),
        ({"bad_words": ["ab " * 600]}, "tokens in bad_words"),
    ],
)
def test_what_is_past_a_limit_of_vllm_is_refused(bridge, fields, message):
    with pytest.raises(UnsupportedError, match=message):
        bridge.complete(PROMPT, GREEDY.replace(**fields))


class TestPinnedSessions:
    def test_the_whole_context_stays_cached_in_one_request(self, bridge):
        with bridge.session(pin=True) as session:
            session.complete(PROMPT, GREEDY)
            for chunk in (" And Spain?", " And Italy?"):
                # Far less than a block, so the prefix cache could hold none of it.
                held = len(session.token_ids) - 1
                assert session.complete(chunk, GREEDY).cached_tokens == held
                assert open_requests(bridge) == 1
        assert_answers(bridge)
        assert open_requests(bridge) == 0

    def test_each_turn_has_its_own_parameters_and_the_default_sessions_ids(
        self, bridge, model, tmp_path
    ):
        each = [
            GREEDY,
            GREEDY.replace(repetition_penalty=1.8, presence_penalty=1),
            GREEDY.replace(min_tokens=2, logit_bias={2: 100}),
            GREEDY.replace(bad_words=["The", "assistant"], max_tokens=2),
            GREEDY.replace(allowed_token_ids=[50, 60]),
            GREEDY,
            GREEDY.replace(temperature=1, seed=3),
            GREEDY.replace(temperature=1, seed=3),
            GREEDY.replace(logprobs=2),
            GREEDY.replace(prompt_logprobs=0),
            GREEDY.replace(structured_outputs={"choice": ["x", "y"]}),
            GREEDY.replace(lora_adapter=save_lora_adapter(model, tmp_path)),
            GREEDY,
        ]
        with bridge.session(pin=True) as pinned, bridge.session() as plain:
            for params in each:
                ours, expected = (s.complete(f" {PROMPT}", params) for s in (pinned, plain))
                assert ours.token_ids == expected.token_ids, params
            assert pinned.logprobs == pytest.approx(plain.logprobs, abs=1e-3)

    def test_embeddings_are_refused_and_the_session_goes_on(self, bridge):
        with bridge.session(pin=True) as session:
            session.complete("The capital of", GREEDY.replace(max_tokens=0))
            with pytest.raises(UnsupportedError, match="without pin=True"):
                session.complete({"prompt_embeds": bridge.embed(" Spain")}, GREEDY)
            assert_is_greedy(bridge, session.complete(" France is", GREEDY))

    def test_more_sessions_than_max_num_seqs_starve_no_request(self, bridge):
        sessions = [bridge.session(pin=True) for _ in range(MAX_NUM_SEQS + 1)]
        for session in sessions:
            session.complete("The capital of", GREEDY.replace(max_tokens=0))
        assert open_requests(bridge) == MAX_NUM_SEQS // 2
        for session in (sessions[0], sessions[-1]):
            assert_is_greedy(bridge, session.complete(" France is", GREEDY))
        for session in sessions:
            session.close()
        assert_answers(bridge)
        assert open_requests(bridge) == 0


class TestAdapters:
    @pytest.fixture
    def folder(self, model, tmp_path):
        return Path(save_lora_adapter(model, tmp_path))

    def rewrite(self, folder, change):
        file = folder / "adapter_model.safetensors"
        weights = {key: change(key, value).clone() for key, value in load_file(file).items()}
        save_file(weights, file)

    def test_an_adapter_that_is_written_again_is_loaded_again(self, bridge, folder):
        plain = GREEDY.replace(max_tokens=1, logprobs=0)
        tuned = plain.replace(lora_adapter=str(folder))
        base = pytest.approx(bridge.complete(PROMPT, plain).logprobs, abs=1e-4)
        assert bridge.complete(PROMPT, tuned).logprobs != base
        self.rewrite(folder, lambda key, value: torch.zeros_like(value))
        assert bridge.complete(PROMPT, tuned).logprobs == base

    def test_an_adapter_for_a_narrower_model_is_refused(self, bridge, folder):
        self.rewrite(folder, lambda key, value: value[:, :32] if "lora_A" in key else value)
        with pytest.raises(InputError, match="another model.* 32 features, but the layer has 64"):
            bridge.complete(PROMPT, GREEDY.replace(lora_adapter=str(folder)))

    def test_an_adapter_that_vllm_cannot_load_does_not_kill_it(self, bridge, folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"r": 64}))
        with pytest.raises(InputError, match="max_lora_rank"):
            bridge.complete(PROMPT, GREEDY.replace(lora_adapter=str(folder)))
        assert_answers(bridge)

    def test_a_broken_file_is_named(self, bridge, folder):
        (folder / "adapter_model.safetensors").write_bytes(b"not tensors")
        with pytest.raises(InputError, match="broken adapter_model.safetensors"):
            bridge.complete(PROMPT, GREEDY.replace(lora_adapter=str(folder)))


class TestAgainstTheRenderer:
    """Our ids are the ones that vLLM would have made of the same prompt."""

    fragments = st.sampled_from(
        [" ", "  ", "\n", "\t", "'s", "12", "the", " é", "東京", "🙂", "<|"]
    )
    texts = st.lists(fragments | st.text(min_size=1, max_size=8), min_size=1).map("".join)

    @settings(max_examples=100)
    @given(text=texts)
    @example(text="a  1 2")
    @example(text="<|im_start|>user\nHi<|im_end|>")
    def test_text(self, bridge, text):
        (theirs,) = llm_of(bridge).renderer.render_cmpl([{"prompt": text}])
        assert bridge.preprocessor.token_ids(text) == theirs["prompt_token_ids"]

    @given(contents=st.lists(texts, min_size=1, max_size=5), system=st.booleans())
    def test_chats(self, bridge, contents, system):
        from vllm.renderers import ChatParams

        roles = ["system"] * system + ["user", "assistant"] * 3
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        options = {"add_generation_prompt": True, "tokenize": True}
        _, (theirs,) = llm_of(bridge).renderer.render_chat(
            [messages], ChatParams(chat_template_kwargs=options)
        )
        assert bridge.preprocessor.token_ids({"messages": messages}) == theirs["prompt_token_ids"]


def test_closing_fails_the_open_requests_and_leaves_no_process_and_no_error(
    bridge, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    processes = engine_processes()
    assert len(processes) == 1
    idle = bridge.session(pin=True)
    idle.complete(PROMPT, GREEDY)
    stream = bridge.generate(PROMPT, SamplingParams(max_tokens=500, ignore_eos=True))
    next(stream)
    bridge.close()
    assert still_running(processes) == []
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    with pytest.raises(EngineError, match="closed"):
        list(stream)
