"""Our engine on the official vLLM's own configuration, renderer, checks and `AsyncLLM`.

That build cannot run a model without a GPU, so its engine process alone is replaced: by a recorder,
which gets each request as it would cross the socket. test_vllm_official.py runs this file.
"""

import asyncio
import inspect
import pydoc
import shutil
import threading
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import vllm
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.core_client import AsyncMPClient, EngineCoreClient, _with_packed_prompt
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.encoder_only import EncoderOnlyModelState
from vllm.v1.worker.gpu_worker import Worker

from promptwire import EngineError, InputError, InputPreprocessor, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.shared.setup import EngineSetup
from promptwire.engine_bridge._engines.vllm import internals, open_engine
from promptwire.engine_bridge._engines.vllm.launch import checked_arguments
from promptwire.engine_bridge._engines.vllm.worker import WorkerExtension
from promptwire.testing.conformance import save_lora_adapter
from support.media import QUICK, SPOKEN_WAV, draw_shape, spoken_samples
from support.models import CROSS_ENCODER, SMOLVLM, T5, WHISPER
from support.real_vllm import llm_of, save_tiny_vllm_llama, vllm_bridge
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
        self.calls, self.version = [], "default"

    pause_generation_async = AsyncMPClient.pause_generation_async
    resume_scheduler_async = AsyncMPClient.resume_scheduler_async
    collective_rpc_async = AsyncMPClient.collective_rpc_async
    set_weight_version_async = AsyncMPClient.set_weight_version_async
    sleep_async = AsyncMPClient.sleep_async
    wake_up_async = AsyncMPClient.wake_up_async

    async def call_utility_all_async(self, method, *arguments, **options):
        """Record a call that the engine process has, and that can be sent with no pickle."""
        arguments = MsgpackDecoder().decode(MsgpackEncoder().encode(arguments))
        inspect.signature(getattr(EngineCoreProc, method)).bind(self, *arguments)
        self.calls.append((method, *arguments))
        if method == "set_weight_version":
            (self.version,) = arguments
        return [True]

    call_utility_async = call_utility_all_async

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
        self.outputs.put_nowait(EngineCoreOutputs(outputs=[output], weight_version=self.version))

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
        patch.setattr(registry, "_run_in_subprocess", lambda run: run())
        yield


@contextmanager
def recorded(model, logprobs_mode="raw", **options):
    cores = []

    def make_core(vllm_config, **arguments):
        cores.append(RecordingCore(vllm_config))
        return cores[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineCoreClient, "make_async_mp_client", make_core)
        with vllm_bridge(model, options, logprobs_mode=logprobs_mode) as bridge:
            yield bridge, cores[0]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_vllm_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def text(llama):
    with recorded(llama, enable_lora=True) as opened:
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
        "allowed_token_ids": [4, 5, *REPLY],
    }
    bridge.complete("Hi", SamplingParams(**fields, ignore_eos=True, bad_words=["Paris"]))
    sent = core.requests[-1].sampling_params
    assert {name: getattr(sent, name) for name in fields} == fields
    assert (sent.all_stop_token_ids, sent.eos_token_id) == ({9}, None)
    assert sent.bad_words_token_ids == reference_tokenizer(["Paris", " Paris"])["input_ids"]


def test_embeddings_arrive_alone_and_among_ids(text):
    bridge, core = text
    rows = torch.randn(2, 64, dtype=torch.float64)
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


def test_an_adapter_is_loaded_once_and_goes_with_each_request(text, llama, tmp_path):
    bridge, core = text
    folder = save_lora_adapter(llama, tmp_path)
    bridge.complete("Hi", TWO.replace(n=2, lora_adapter=folder))
    assert [adapter.lora_path for adapter in core.adapters] == [folder]
    assert [request.lora_request for request in core.requests[-2:]] == core.adapters * 2


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "enable_lora_embedding_modules"),
        ({"lora_target_modules": ["v_proj"]}, "lora_target_modules"),
        ({"enable_lora_embedding_modules": True}, None),
    ],
)
def test_an_adapter_is_refused_if_vllm_would_ignore_a_part(llama, tmp_path, options, advice):
    parts = {
        "lm_head": ("lm_head.lora_A.weight", (4, 64)),
        "embed_tokens": ("model.embed_tokens.lora_embedding_A", (4, 49152)),
    }
    with recorded(llama, enable_lora=True, **options) as (bridge, _):
        for module, (key, shape) in parts.items():
            folder = save_lora_adapter(llama, tmp_path / module)
            file = Path(folder, "adapter_model.safetensors")
            save_file({f"base_model.model.{key}": torch.zeros(shape)}, file)
            if advice is None:
                assert bridge.complete("Hi", TWO.replace(lora_adapter=folder)).token_ids == REPLY
                continue
            with pytest.raises(UnsupportedError, match=f"changes {module}.*{advice}"):
                bridge.complete("Hi", TWO.replace(lora_adapter=folder))


def test_a_schema_arrives_as_a_grammar_that_limits_blanks(text):
    from llguidance import LLMatcher, LLTokenizer
    from vllm.v1.structured_output.backend_guidance import serialize_guidance_grammar
    from vllm.v1.structured_output.request import get_structured_output_key

    bridge, core = text
    bridge.complete("Hi", TWO.replace(structured_outputs={"json": {"type": "array"}}))
    form = core.requests[-1].sampling_params.structured_outputs
    grammar = serialize_guidance_grammar(*get_structured_output_key(form))
    matcher = LLMatcher(LLTokenizer("byte"), grammar)
    assert matcher.validate_tokens(list(b"[1," + b" " * 100)) == 3 + 24


def test_only_a_stream_asks_for_deltas(text):
    bridge, core = text
    bridge.complete("Hi", TWO)
    list(bridge.generate("Hi", TWO))
    kinds = [request.sampling_params.output_kind.name for request in core.requests[-2:]]
    assert kinds == ["FINAL_ONLY", "DELTA"]


def test_the_batch_sizes_on_an_h100_are_those_of_vllms_own_class(llama, monkeypatch):
    configs = []
    platform = type(current_platform)
    monkeypatch.setattr(platform, "get_device_total_memory", lambda *_: 80 * 2**30)
    monkeypatch.setattr(platform, "get_device_name", lambda *_: "NVIDIA H100")
    defaults = vllm.EngineArgs.get_batch_defaults

    def defaults_on_a_gpu(cls, world_size):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(platform, "is_cpu", lambda *_: False)
            return defaults(world_size)

    def record(self, vllm_config, **arguments):
        configs.append(vllm_config)
        raise InterruptedError

    monkeypatch.setattr(vllm.EngineArgs, "get_batch_defaults", classmethod(defaults_on_a_gpu))
    monkeypatch.setattr("vllm.v1.engine.llm_engine.LLMEngine.__init__", record)
    with pytest.raises(InterruptedError):
        vllm.LLM(llama, enforce_eager=True)
    with recorded(llama) as (bridge, _):
        configs.append(llm_of(bridge).vllm_config)
    sizes = [
        (c.scheduler_config.max_num_seqs, c.scheduler_config.max_num_batched_tokens)
        for c in configs
    ]
    assert sizes == [(1024, 16384)] * 2


def test_an_update_pauses_loads_a_whole_checkpoint_and_labels_the_ids(llama):
    expected = load_file(Path(llama, "model.safetensors")) | {"model.norm.weight": torch.zeros(64)}
    with recorded(llama, logprobs_mode="processed") as (bridge, core):
        assert llm_of(bridge).model_config.logprobs_mode == "processed_logprobs"
        bridge.update_weights([("model.norm.weight", torch.zeros(64))], version="default")
        _, clear, (_, method, _, arguments, _), label, resume = core.calls
        assert clear == ("pause_generation", "keep", True)
        assert (label[0], resume) == ("set_weight_version", ("resume_scheduler",))
        extension = llm_of(bridge).vllm_config.parallel_config.worker_extension_cls
        worker = mock.create_autospec(Worker, instance=True)
        getattr(pydoc.locate(extension), method)(worker, *arguments)
        folder = Path(worker.reload_weights.call_args.kwargs["weights_path"])
        saved = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
        torch.testing.assert_close(saved, expected)
        assert bridge.complete("Hi", TWO).policy_versions == ["default"] * 2
    assert not folder.exists()


def test_a_failed_reload_leaves_no_tensor_behind_for_the_next():
    layer = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(layer)
    layerwise.record_metadata_for_reloading(model)

    def reload_weights(weights_path):
        layerwise.initialize_layerwise_reload(model)
        layer.bias.weight_loader(layer.bias, torch.full((2,), float(weights_path)))
        if weights_path == "1":
            raise OSError
        layer.weight.weight_loader(layer.weight, torch.eye(2))
        layerwise.finalize_layerwise_processing(model, None)

    worker = SimpleNamespace(
        get_model=lambda: model, reload_weights=reload_weights, model_config=None
    )
    with pytest.raises(OSError):
        WorkerExtension.promptwire_reload(worker, "1")
    assert not layer.weight.is_meta
    WorkerExtension.promptwire_reload(worker, "2")
    assert layer(torch.ones(2)).tolist() == [3, 3]


def test_an_output_that_spans_an_update_has_the_version_of_each_id(llama, monkeypatch):
    async def answer(request):
        for token, version in ((101, "default"), (102, core.version)):
            output = EngineCoreOutput(request.request_id, [token])
            core.outputs.put_nowait(EngineCoreOutputs(outputs=[output], weight_version=version))

    with recorded(llama) as (bridge, core):
        bridge.update_weights(llama, version="new")
        monkeypatch.setattr(core, "add_request_async", answer)
        versions = []
        for delta in bridge.generate([5], SamplingParams(max_tokens=9)):
            versions += delta.policy_versions or [None] * len(delta.token_ids)
            if len(versions) == 2:
                break
    assert versions == [None, "new"]


def test_on_a_gpu_sleep_needs_its_option_and_loads_before_the_cache_is_back(llama, monkeypatch):
    on_a_gpu = SimpleNamespace(device_type="cuda")
    monkeypatch.setattr("promptwire.engine_bridge._engines.vllm.engine.current_platform", on_a_gpu)
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda *_: True)
    with recorded(llama) as (bridge, _), pytest.raises(UnsupportedError, match="enable_sleep_mode"):
        bridge.sleep()
    with recorded(llama, enable_sleep_mode=True) as (bridge, core):
        bridge.sleep()
        bridge.update_weights(llama)
        assert core.calls[-1][:2] == ("sleep", 1)
        core.calls.clear()
        bridge.wake()
    assert core.calls[0] == ("wake_up", ["weights"])
    assert (core.calls[1][1], core.calls[3]) == ("promptwire_reload", ("wake_up", None))


def preprocessor_for(config, folder, llama, **options):
    """A model without weights, which vLLM's configuration does not read."""
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(folder)
    return InputPreprocessor.from_pretrained(folder, **options)


@pytest.mark.parametrize("width", [0, 16])
def test_embeddings_are_off_only_where_each_layer_needs_the_ids(llama, tmp_path, width):
    config = transformers.Gemma4TextConfig(
        hidden_size_per_layer_input=width, architectures=["Gemma4ForCausalLM"]
    )
    pre = preprocessor_for(config, tmp_path, llama)
    assert checked_arguments(EngineSetup(preprocessor=pre)).enable_prompt_embeds == (width == 0)
    if width:
        with pytest.raises(UnsupportedError, match="cannot set enable_prompt_embeds"):
            vllm_bridge(pre, {"enable_prompt_embeds": True})


def test_a_model_that_does_not_start_with_embeddings_starts_without(llama, monkeypatch):
    def make_core(vllm_config, **arguments):
        if vllm_config.model_config.enable_prompt_embeds:
            raise RuntimeError("Engine core initialization failed")
        return RecordingCore(vllm_config)

    monkeypatch.setattr(EngineCoreClient, "make_async_mp_client", make_core)
    with vllm_bridge(llama) as bridge:
        assert bridge.complete("Hi", TWO).token_ids == REPLY
        with pytest.raises(UnsupportedError, match="enable_prompt_embeds is off"):
            bridge.complete({"prompt_embeds": torch.zeros(2, 64)}, TWO)
    with pytest.raises(EngineError, match="did not start"):
        vllm_bridge(llama, {"enable_prompt_embeds": True})


@pytest.mark.parametrize(
    ("asked", "length"), [(None, 4096), (1000, 1000), (32768, 32768), (131072, 131072)]
)
def test_longrope_gets_the_length_that_was_asked_for(llama, tmp_path, asked, length):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = transformers.Phi3Config(
        max_position_embeddings=131072,
        original_max_position_embeddings=4096,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
        architectures=["Phi3ForCausalLM"],
    )
    pre = preprocessor_for(config, tmp_path, llama, max_model_len=asked)
    arguments = checked_arguments(EngineSetup(preprocessor=pre))
    assert arguments.create_model_config().max_model_len == length


@pytest.mark.parametrize(("mode", "backend"), [(None, "guidance"), ("mistral", "xgrammar")])
def test_a_mistral_tokenizer_before_tekken_has_structured_output(llama, tmp_path, mode, backend):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    pre = InputPreprocessor.from_pretrained(tmp_path)
    # These two files make vLLM choose Mistral's own tokenizer.
    (tmp_path / "consolidated.safetensors").touch()
    source = files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
    shutil.copy(source, tmp_path / "tokenizer.model.v3")
    with recorded(pre, **{"tokenizer_mode": mode} if mode else {}) as (bridge, core):
        bridge.complete([5], TWO.replace(structured_outputs={"regex": "a+"}))
    assert core.requests[-1].sampling_params.structured_outputs._backend == backend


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
