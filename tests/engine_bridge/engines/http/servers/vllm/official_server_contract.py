"""Our requests and our reading of replies, against the official vLLM's own protocol classes.

That build cannot serve without a GPU. test_vllm_official.py runs this file.
"""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
import vllm
from fastapi import FastAPI
from vllm.config import DeviceConfig, ModelConfig
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.rl.factories import register_rl_api_routers
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.entrypoints.serve import register_vllm_dev_api_routers
from vllm.logprobs import Logprob
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.gpu_worker import Worker

from promptwire import InputPreprocessor, SamplingParams
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.servers.vllm.dev_routes import DevRoutes
from promptwire.engine_bridge._engines.http.servers.vllm.replies import output_of
from promptwire.engine_bridge._engines.http.servers.vllm.requests import encode_request
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.preprocess import pipeline_of
from support.media import QUICK, draw_shape
from support.models import SMOLVLM

FIELDS = {
    "max_tokens": 9,
    "min_tokens": 2,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 2**63 - 1,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.4,
    "stop_token_ids": [7, 8],
    "logit_bias": {11: 2.5},
    "bad_words": ["no"],
    "logprobs": 0,
    "allowed_token_ids": [7, 8, 9],
}
SALT = "me@example.org/" * 20


@pytest.fixture(scope="module")
def body_for():
    pre = InputPreprocessor.from_pretrained(SMOLVLM)
    model = LocalModel(pipeline_of(pre))
    params = SamplingParams(**FIELDS, prompt_logprobs=1, structured_outputs={"regex": "a+"})

    def encode(prompt, stream):
        inputs = pre.preprocess(prompt | {"cache_salt": SALT})
        request = EngineRequest(request_id="a", inputs=inputs, params=params, max_tokens=9)
        return json.loads(encode_request(request, model, SMOLVLM, stream)[1])

    return encode


def assert_carried(request, sampling, stream):
    assert {name: getattr(sampling, name) for name in FIELDS} == FIELDS
    assert sampling.ignore_eos and sampling.structured_outputs.regex == "a+"
    assert sampling.prompt_logprobs == (None if stream else 1)
    assert request.cache_salt and request.return_token_ids


def test_this_is_the_official_release():
    assert vllm.__version__.startswith("0.35")


@pytest.mark.parametrize("stream", [True, False])
def test_completions_knows_and_carries_every_field(body_for, stream):
    body = body_for({"prompt": "Hello"}, stream)
    assert body.keys() <= CompletionRequest.model_fields.keys()
    request = CompletionRequest.model_validate(body)
    slanted = {"top_k": 1, "temperature": 2.0, "repetition_penalty": 2.0}
    assert_carried(request, request.to_sampling_params(request.max_tokens, slanted), stream)


@pytest.mark.parametrize("stream", [True, False])
def test_generate_knows_and_carries_every_field(body_for, stream):
    image = {"multi_modal_data": {"image": draw_shape()}, "mm_processor_kwargs": QUICK}
    body = body_for({"prompt": "<image>What is it?"} | image, stream)
    assert body.keys() <= GenerateRequest.model_fields.keys()
    request = GenerateRequest.model_validate(body)
    assert len(request.content_parts) == 1
    assert_carried(request, request.sampling_params, stream)


async def test_the_dev_routes_make_the_calls_that_we_mean():
    app = FastAPI()
    register_vllm_dev_api_routers(app)
    register_rl_api_routers(app)
    llm = app.state.engine_client = mock.create_autospec(AsyncLLM, instance=True)
    llm.get_weight_version.return_value = "default"
    llm.collective_rpc.return_value = [None]
    client = Client("http://127.0.0.1", ServerOptions(), httpx.create_ssl_context())
    client._http = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), headers={"Content-Type": "application/json"}
    )
    routes = DevRoutes(client)
    assert await routes.weights_label() is None
    await routes.pause()
    await routes.load_weights(Path("/weights"), "one")
    await routes.resume()
    await routes.reset_cache()
    config = {"device_config": {"device": "cuda"}, "model_config": {"enable_sleep_mode": True}}
    with mock.patch.object(client, "ask", return_value={"vllm_config": config}):
        await routes.sleep()
    await routes.wake()

    arguments = {"weights_path": "/weights"}
    inspect.signature(Worker.reload_weights).bind(None, **arguments)
    assert "enable_sleep_mode" in ModelConfig.__dataclass_fields__
    assert "device" in DeviceConfig.__dataclass_fields__
    assert llm.method_calls[1:] == [
        mock.call.pause_generation(mode="keep", clear_cache=True),
        mock.call.update_weight_version("loading one"),
        mock.call.collective_rpc(method="reload_weights", timeout=None, args=(), kwargs=arguments),
        mock.call.update_weight_version("one"),
        mock.call.resume_generation(),
        mock.call.reset_prefix_cache(True, False),
        mock.call.reset_mm_cache(),
        mock.call.reset_encoder_cache(),
        mock.call.sleep(1, "keep", True),
        mock.call.wake_up(None),
    ]


def test_the_logprobs_of_both_routes_are_read():
    row = {5: Logprob(-9.0, rank=40), 6: Logprob(-0.5, rank=1), 7: Logprob(-1.5, rank=2)}
    serving = SimpleNamespace(_get_decoded_token=OpenAIServingCompletion._get_decoded_token)
    for logprobs in (
        OpenAIServingCompletion._create_completion_logprobs(
            serving, [5], [row], 2, None, return_as_token_id=True
        ),
        ServingTokens._create_tokens_logprobs(serving, [5], [row]),
    ):
        output = output_of({"token_ids": [5], "logprobs": logprobs.model_dump()}, 2, 10)
        assert (output.logprobs, output.top_logprobs) == ([-9.0], [{6: -0.5, 7: -1.5}])
