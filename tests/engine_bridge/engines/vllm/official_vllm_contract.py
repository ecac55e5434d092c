"""Our engine on the official vLLM's own configuration, renderer, checks and `AsyncLLM`.

That build cannot run a model without a GPU, so its engine process alone is replaced: by a recorder,
which gets each request as it would cross the socket. test_vllm_official.py runs this file.
"""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from transformers import AutoProcessor
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient, _with_packed_prompt
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState

from promptwire import EngineError, InputError, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.shared.setup import EngineSetup
from promptwire.engine_bridge._engines.vllm import internals, open_engine
from promptwire.testing.conformance import save_lora_adapter
from support.media import QUICK, SPOKEN_WAV, draw_shape, spoken_samples
from support.models import CROSS_ENCODER, SMOLLM, SMOLVLM, T5, WHISPER
from support.real_vllm import llm_of, vllm_bridge
from support.tiny_media import QWEN_AUDIO, save_tiny_qwen2_audio

REPLY = [101, 102]
TWO = SamplingParams(max_tokens=2)


class RecordingCore:
    """Answers every request with `REPLY`, or with a score of 1.5."""

    def __init__(self, vllm_config):
        vllm_config.cache_config.kv_cache_size_tokens = 100_000
        self.pools = vllm_config.model_config.runner_type == "pooling"
        self.resources = SimpleNamespace(engine_dead=False)
        self.requests, self.aborted, self.adapters = [], [], []
        self.outputs = asyncio.Queue()

    async def get_supported_tasks_async(self):
        return ("classify",) if self.pools else ("generate",)

    async def add_request_async(self, request):
        frames = MsgpackEncoder().encode(_with_packed_prompt(request))
        request = MsgpackDecoder(EngineCoreRequest).decode(frames)
        request.prompt_token_ids = request.prompt_token_ids.tolist()
        self.requests.append(request)
        output = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.LENGTH)
        if self.pools:
            output.pooling_output = torch.tensor([1.5])
        else:
            output.new_token_ids = list(REPLY)
            if request.sampling_params.logprobs is not None:
                ids = np.array([[token, 7] for token in REPLY])
                output.new_logprobs = LogprobsLists(
                    ids, np.array([[-2, -1.0]] * 2), np.array([2, 2])
                )
        self.outputs.put_nowait(EngineCoreOutputs(outputs=[output]))

    async def get_output_async(self):
        return await self.outputs.get()

    async def abort_requests_async(self, request_ids):
        self.aborted += request_ids

    async def add_lora_async(self, adapter):
        self.adapters.append(adapter)
        return True

    def shutdown(self, timeout=None):
        self.resources.engine_dead = True


@pytest.fixture(scope="module", autouse=True)
def any_platform():
    with pytest.MonkeyPatch.context() as patch:
        # Neither the needs nor the limits of its CPU runner are a GPU's.
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        patch.setattr(type(current_platform), "uses_standalone_cpu_model_runner", lambda *_: False)
        # It would inspect each model class in a new interpreter.
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        yield


@contextmanager
def recorded(model, **options):
    cores = []

    def make_core(vllm_config, **arguments):
        cores.append(RecordingCore(vllm_config))
        return cores[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineCoreClient, "make_async_mp_client", make_core)
        with vllm_bridge(model, options) as bridge:
            yield bridge, cores[0]


@pytest.fixture(scope="module")
def text():
    with recorded(SMOLLM, enable_lora=True) as opened:
        yield opened


def test_this_is_the_official_version():
    assert vllm.__version__ == "0.35.0"


@pytest.mark.parametrize(
    "name", ["_bad_words_token_ids", "update_from_generation_config", "verify"]
)
def test_a_vllm_that_has_lost_a_name_of_its_parameters_is_refused(text, monkeypatch, name):
    monkeypatch.delattr(vllm.SamplingParams, name)
    with pytest.raises(EngineError, match=f"not supported.*{name}"):
        internals.check_internals(llm_of(text[0]))


def test_a_vllm_that_has_lost_a_name_of_its_engine_does_not_start(pre, monkeypatch):
    monkeypatch.delattr(OutputProcessor, "propagate_error")
    with pytest.raises(EngineError, match="not supported.*propagate_error"), recorded(pre):
        pass


def test_t5_is_refused():
    with pytest.raises(UnsupportedError, match="does not run T5"):
        vllm_bridge(T5)


def test_ids_and_a_salt_arrive_and_logprobs_come_back(text):
    bridge, core = text
    result = bridge.complete(
        {"prompt_token_ids": [5, 6], "cache_salt": "s"}, TWO.replace(logprobs=1)
    )
    assert (core.requests[-1].prompt_token_ids, core.requests[-1].cache_salt) == ([5, 6], "s")
    assert (result.token_ids, result.logprobs) == (REPLY, [-2, -2])
    assert result.top_logprobs == [{7: -1}] * 2


def test_every_parameter_arrives(text, reference_tokenizer):
    bridge, core = text
    fields = {
        "max_tokens": 2,
        "min_tokens": 1,
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.1,
        "seed": 2**63 - 1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "stop_token_ids": [9],
        "logit_bias": {4: 1.5},
    }
    bridge.complete("Hi", SamplingParams(**fields, ignore_eos=True, bad_words=["Paris"]))
    sent = core.requests[-1].sampling_params
    assert {name: getattr(sent, name) for name in fields} == fields
    assert (sent.all_stop_token_ids, sent.eos_token_id) == ({9}, None)
    assert sent.bad_words_token_ids == reference_tokenizer(["Paris", " Paris"])["input_ids"]


def test_embeddings_arrive_alone_and_among_ids(text):
    bridge, core = text
    rows = torch.randn(2, 576, dtype=torch.float64)
    bridge.complete({"prompt_embeds": rows}, TWO)
    assert torch.equal(core.requests[-1].prompt_embeds, rows.float())
    assert core.requests[-1].prompt_is_token_ids == [False, False]
    with bridge.session() as session:
        session.complete([5], TWO)
        session.complete({"prompt_embeds": rows}, TWO)
    sent = core.requests[-1]
    assert sent.prompt_token_ids[:3] == [5, *REPLY]
    assert sent.prompt_is_token_ids == [True] * 3 + [False] * 2
    assert torch.equal(sent.prompt_embeds[3:], rows.float())


def test_a_form_is_checked_and_arrives(text):
    bridge, core = text
    bridge.complete("Hi", TWO.replace(structured_outputs={"regex": "a+"}))
    form = core.requests[-1].sampling_params.structured_outputs
    assert (form.regex, form._backend) == ("a+", "guidance")
    with pytest.raises(InputError):
        bridge.complete("Hi", TWO.replace(structured_outputs={"regex": "(a"}))


def test_an_adapter_is_loaded_once_and_goes_with_each_request(text, tmp_path):
    bridge, core = text
    folder = save_lora_adapter(SMOLLM, tmp_path)
    bridge.complete("Hi", TWO.replace(n=2, lora_adapter=folder))
    assert [adapter.lora_path for adapter in core.adapters] == [folder]
    assert [request.lora_request for request in core.requests[-2:]] == core.adapters * 2


def test_a_pinned_session_is_one_request_that_gets_its_last_token_again(text):
    bridge, core = text
    with bridge.session(pin=True) as session:
        session.complete([5, 6], TWO)
        session.complete([7], TWO)
    first, second = core.requests[-2:]
    assert first.resumable
    assert first.request_id == second.request_id
    assert (first.prompt_token_ids, second.prompt_token_ids) == ([5, 6], [REPLY[-1], 7])
    bridge.complete("Hi", TWO)
    assert first.request_id in core.aborted


def test_an_image_arrives_with_the_processors_ids_and_pixels_each_time():
    image, prompt = draw_shape(), "User:<image>What is this?"
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    expected = processor(text=prompt, images=[image], return_tensors="pt", **QUICK)
    request = {"prompt": prompt, "multi_modal_data": {"image": image}, "mm_processor_kwargs": QUICK}
    with recorded(SMOLVLM) as (bridge, core):
        for salt in ("a", "a", "b"):
            bridge.complete(request | {"cache_salt": salt}, TWO)
    for sent in core.requests:
        assert sent.prompt_token_ids == expected["input_ids"][0].tolist()
        pixels = sent.mm_features[0].data["pixel_values"].data
        torch.testing.assert_close(pixels, expected["pixel_values"][0])
    a, again, b = (sent.mm_features[0].identifier for sent in core.requests)
    assert a == again != b
    assert [sent.cache_salt for sent in core.requests] == ["a", "a", "b"]


def test_audio_for_a_decoder_only_model_expands_to_the_processors_ids(tmp_path):
    save_tiny_qwen2_audio(tmp_path)
    text, samples = f"Listen: {QWEN_AUDIO} What is said?", spoken_samples()[:16_000]
    processor = AutoProcessor.from_pretrained(tmp_path)
    expected = processor(text=text, audio=[samples], sampling_rate=16_000)
    with recorded(str(tmp_path)) as (bridge, core):
        bridge.complete({"prompt": text, "multi_modal_data": {"audio": (samples, 16_000)}}, TWO)
    assert core.requests[0].prompt_token_ids == list(expected["input_ids"][0])


def test_a_cancelled_start_shuts_the_engine_down_once_it_is_up(pre, monkeypatch):
    asked, cancelled, shut_down = (threading.Event() for _ in range(3))

    def slow_core(vllm_config, **arguments):
        asked.set()
        cancelled.wait()
        core = RecordingCore(vllm_config)
        core.shutdown = lambda timeout=None: shut_down.set()
        return core

    async def start_and_cancel():
        starting = asyncio.create_task(open_engine(EngineSetup(preprocessor=pre)))
        assert await asyncio.to_thread(asked.wait, 200)
        starting.cancel()
        await asyncio.wait([starting])

    monkeypatch.setattr(EngineCoreClient, "make_async_mp_client", slow_core)
    asyncio.run(start_and_cancel())
    cancelled.set()
    assert shut_down.wait(200)


def test_speech_arrives_with_its_decoder_prompt_as_it_is():
    processor = AutoProcessor.from_pretrained(WHISPER)
    start = "<|startofprev|> Hi<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    ids = processor.tokenizer.encode(start, add_special_tokens=False)
    encoder = {"prompt": "", "multi_modal_data": {"audio": SPOKEN_WAV}, "cache_salt": "s"}
    with recorded(WHISPER) as (bridge, core):
        bridge.complete({"encoder_prompt": encoder, "decoder_prompt": ids}, TWO)
    (sent,) = core.requests
    assert (sent.prompt_token_ids, sent.cache_salt) == (ids, "s")
    expected = processor(spoken_samples(), sampling_rate=16_000, return_tensors="pt")
    features = sent.mm_features[0].data["input_features"].data
    torch.testing.assert_close(features, expected["input_features"][0], atol=1e-3, rtol=0)


def test_the_model_runner_rebuilds_a_pairs_token_type_ids(monkeypatch):
    with recorded(CROSS_ENCODER) as (bridge, core):
        assert bridge.score("a query", ["a text"]) == [1.5]
        expected = bridge.preprocessor.tokenizer("a query", "a text")
    (sent,) = core.requests
    assert sent.prompt_token_ids == expected["input_ids"]
    monkeypatch.setattr(DefaultModelState, "add_request", lambda *_: None)
    state = object.__new__(EncoderOnlyModelState)
    state.token_type_ids = {}
    request = {"prompt_token_ids": sent.prompt_token_ids, "pooling_params": sent.pooling_params}
    state.add_request(0, SimpleNamespace(req_id="a", **request))
    assert state.token_type_ids["a"].tolist() == expected["token_type_ids"]
    assert sent.pooling_params.use_activation is False
