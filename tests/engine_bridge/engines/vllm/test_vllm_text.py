"""SmolLM2 on real vLLM. The tests share one engine, which the last of them closes."""

import json
import logging
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from promptwire import EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.testing.conformance import EngineConformance, save_lora_adapter
from support.batches import assert_runs_a_file
from support.models import SMOLLM
from support.real_vllm import engine_processes, llm_of, still_running, vllm_bridge

pytestmark = pytest.mark.engines

PROMPT = "The capital of France is"
GREEDY = SamplingParams(temperature=0, max_tokens=3)
MAX_NUM_SEQS = 16


@pytest.fixture(scope="module")
def bridge():
    with vllm_bridge(SMOLLM, {"enable_lora": True, "max_num_seqs": MAX_NUM_SEQS}) as bridge:
        yield bridge


def open_requests(bridge):
    return llm_of(bridge).output_processor.get_num_unfinished_requests()


def assert_answers(bridge):
    assert bridge.complete(PROMPT, GREEDY.replace(max_tokens=1)).text == " Paris"


class TestConformance(EngineConformance):
    pass


def test_it_declares_all_that_a_text_model_can_use(bridge):
    features = {"embeds", "mixed_embeds", "cache_salt", "cached_tokens", "embed", "pin"}
    assert bridge.capabilities.features == features
    assert bridge.capabilities.max_model_len == 8192


def test_options_reach_vllm(bridge):
    assert llm_of(bridge).vllm_config.scheduler_config.max_num_seqs == MAX_NUM_SEQS


def test_a_batch_file_runs(bridge, tmp_path):
    assert_runs_a_file(bridge, tmp_path)


def test_leaving_a_stream_aborts_its_requests(bridge):
    stream = bridge.generate(PROMPT, SamplingParams(n=2, max_tokens=2000, ignore_eos=True))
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

    def test_each_turn_has_its_own_parameters_and_the_default_sessions_ids(self, bridge, tmp_path):
        each = [
            GREEDY,
            GREEDY.replace(repetition_penalty=1.8, presence_penalty=1),
            GREEDY.replace(min_tokens=2, logit_bias={2: 100}),
            GREEDY.replace(bad_words=["The", "assistant"], max_tokens=2),
            GREEDY.replace(temperature=1, seed=3),
            GREEDY.replace(temperature=1, seed=3),
            GREEDY.replace(logprobs=2),
            GREEDY.replace(prompt_logprobs=0),
            GREEDY.replace(structured_outputs={"choice": ["x", "y"]}),
            GREEDY.replace(lora_adapter=save_lora_adapter(SMOLLM, tmp_path)),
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
            assert session.complete(" France is", GREEDY).text.startswith(" Paris")

    def test_more_sessions_than_max_num_seqs_starve_no_request(self, bridge):
        sessions = [bridge.session(pin=True) for _ in range(MAX_NUM_SEQS + 1)]
        for session in sessions:
            session.complete("The capital of", GREEDY.replace(max_tokens=0))
        assert open_requests(bridge) == MAX_NUM_SEQS // 2
        for session in (sessions[0], sessions[-1]):
            assert session.complete(" France is", GREEDY).text.startswith(" Paris")
        for session in sessions:
            session.close()
        assert_answers(bridge)
        assert open_requests(bridge) == 0


class TestAdapters:
    @pytest.fixture
    def folder(self, tmp_path):
        return Path(save_lora_adapter(SMOLLM, tmp_path))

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
        with pytest.raises(InputError, match="another model.* 32 features, but the layer has 576"):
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

    @settings(max_examples=300)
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
    stream = bridge.generate(PROMPT, SamplingParams(max_tokens=2000, ignore_eos=True))
    next(stream)
    bridge.close()
    assert still_running(processes) == []
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
    with pytest.raises(EngineError, match="closed"):
        list(stream)
