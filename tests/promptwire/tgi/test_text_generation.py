import subprocess
import sys

import pytest
from huggingface_hub import (
    TextGenerationInput,
    TextGenerationInputGenerateParameters,
    TextGenerationOutput,
    TextGenerationStreamOutput,
)

from promptwire import (
    AsyncBridge,
    Bridge,
    ContextLengthError,
    InputError,
    SamplingParams,
    UnsupportedError,
)
from promptwire.engine_bridge import Capabilities, EngineOutput
from promptwire.testing import ScriptedEngine, ScriptedReply
from promptwire.tgi import RequestLimits, text_generation
from support.models import T5
from support.tgi import conforms

PROMPT = "The capital of France is"
WITH_EXTRAS = Capabilities(name="scripted", extra_args=frozenset({"typical_p", "watermark"}))


@pytest.fixture
def ask(pre):
    async def ask(engine=" Paris.", *, stream=False, defaults=None, options=None, **parameters):
        engine = ScriptedEngine(engine) if isinstance(engine, str | list) else engine
        request = {"inputs": PROMPT, "parameters": parameters, "stream": stream}
        async with AsyncBridge(pre, engine=engine, sampling_params=defaults) as bridge:
            answer = await text_generation(bridge, request, **options or {})
            return [event async for event in answer] if stream else answer

    return ask


async def test_details_are_left_out_unless_asked_for(ask):
    assert await ask() == {"generated_text": " Paris."}
    assert await ask(return_full_text=True) == {"generated_text": f"{PROMPT} Paris."}


async def test_details_list_each_token_with_the_end_token_marked_special(ask, reference_tokenizer):
    response = await ask(decoder_input_details=True, top_n_tokens=2)
    details = conforms(response, TextGenerationOutput)["details"]
    assert [(token["text"], token["special"]) for token in details["tokens"]] == [
        (" Paris", False),
        (".", False),
        ("<|im_end|>", True),
    ]
    assert (details["finish_reason"], details["generated_tokens"]) == ("eos_token", 3)
    assert details["seed"] is None
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert [token["id"] for token in details["prefill"]] == reference_tokenizer.encode(PROMPT)
    assert "".join(token["text"] for token in details["prefill"]) == PROMPT
    assert [token["logprob"] for token in details["prefill"]] == [None, -1, -1, -1, -1]


@pytest.mark.parametrize("chunk_size", [1, 3])
@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({}, " Paris 🗼 is lovely", "eos_token"),
        ({"max_new_tokens": 1}, " Paris", "length"),
        ({"stop": ["🗼 is"]}, " Paris 🗼 is", "stop_sequence"),
        ({"stop": ["lov"]}, " Paris 🗼 is lov", "stop_sequence"),
        ({"stop": ["Paris 🗼 isn't"]}, " Paris 🗼 is lovely", "eos_token"),
    ],
)
async def test_a_streams_tokens_add_up_to_the_text(ask, parameters, text, reason, chunk_size):
    engine = ScriptedEngine(" Paris 🗼 is lovely", chunk_size=chunk_size)
    *early, last = events = await ask(engine, stream=True, details=True, **parameters)
    tokens = [conforms(event, TextGenerationStreamOutput)["token"] for event in events]
    assert tokens[0]["text"] == " Paris"
    assert "".join(token["text"] for token in tokens if not token["special"]) == text
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert all(event["generated_text"] is event["details"] is None for event in early)
    assert last["generated_text"] == text
    assert last["details"] == {
        "finish_reason": reason,
        "generated_tokens": len(events),
        "input_length": 5,
        "seed": None,
    }


async def test_a_stream_still_ends_when_the_engine_stops_after_its_last_token(ask):
    class OutOfTime(ScriptedEngine):
        async def generate(self, request):
            yield EngineOutput(token_ids=[7042], logprobs=[float("-inf")])
            yield EngineOutput(finish_reason="length")

    first, last = await ask(OutOfTime(""), stream=True, details=True)
    assert first["token"] == {"id": 7042, "text": " Paris", "logprob": None, "special": False}
    assert (last["token"]["text"], last["generated_text"]) == ("", " Paris")
    assert last["details"]["generated_tokens"] == 1


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, {"temperature": 0, "max_tokens": 1024, "seed": None}),
        ({"seed": 5, "repetition_penalty": 1.2}, {"temperature": 0, "repetition_penalty": 1.2}),
        ({"do_sample": True, "seed": 5}, {"temperature": 1, "seed": 5}),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0.5}),
        ({"temperature": 1.0}, {"temperature": 0, "seed": None}),
        ({"temperature": 1.0, "do_sample": True}, {"temperature": 1}),
        ({"top_k": 3}, {"temperature": 1, "top_k": 3}),
        ({"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({"typical_p": 0.5}, {"temperature": 1, "extra_args": {"typical_p": 0.5}}),
        ({"watermark": True}, {"temperature": 0, "extra_args": {"watermark": True}}),
        (
            {"watermark": False, "frequency_penalty": -1},
            {"extra_args": {}, "frequency_penalty": -1},
        ),
    ],
)
async def test_parameters_reach_the_engine_by_the_routers_rules(ask, parameters, expected):
    engine = ScriptedEngine("Hi", capabilities=WITH_EXTRAS)
    await ask(engine, **parameters)
    assert {name: getattr(engine.requests[0].params, name) for name in expected} == expected


async def test_a_bridges_defaults_fill_what_a_request_leaves_out(ask):
    defaults = SamplingParams(max_tokens=7, temperature=0.3, top_k=9)
    for parameters, expected in [
        ({}, (7, 0.3, 9)),
        ({"top_k": 2, "max_new_tokens": 3}, (3, 0.3, 2)),
        ({"do_sample": False}, (7, 0, 9)),
    ]:
        await ask(engine := ScriptedEngine("Hi"), defaults=defaults, **parameters)
        params = engine.requests[0].params
        assert (params.max_tokens, params.temperature, params.top_k) == expected
    with pytest.raises(UnsupportedError, match="the defaults ask for 2"):
        await ask(defaults=SamplingParams(n=2))


async def test_best_of_takes_the_highest_mean_logprob_and_lists_the_rest(ask):
    # The short reply has the higher sum, and the long one the higher mean.
    replies = [ScriptedReply(" No", logprob=-2.0), ScriptedReply(" It is in Paris", logprob=-1.0)]
    response = await ask(engine := ScriptedEngine(replies), best_of=2, top_k=5, details=True)
    details = conforms(response, TextGenerationOutput)["details"]
    (other,) = details["best_of_sequences"]
    assert (response["generated_text"], other["generated_text"]) == (" It is in Paris", " No")
    assert [other["seed"], details["seed"]] == [sent.params.seed for sent in engine.requests]
    assert other["seed"] != details["seed"]
    with pytest.raises(InputError, match="best_of above 1 needs sampling"):
        await ask(best_of=2)


async def test_truncate_keeps_the_end_of_the_prompt(ask, reference_tokenizer):
    await ask(engine := ScriptedEngine("Hi"), truncate=2)
    assert engine.requests[0].inputs["prompt_token_ids"] == reference_tokenizer.encode(" France is")


async def test_token_limits_are_refused_and_never_clipped(ask):
    options = {"limits": RequestLimits(max_input_tokens=4, max_total_tokens=7)}
    with pytest.raises(ContextLengthError, match="inputs has 5 tokens, but may have at most 4"):
        await ask(options=options)
    with pytest.raises(InputError, match="truncate is 5, but must be at most 4"):
        await ask(options=options, truncate=5)
    with pytest.raises(ContextLengthError, match="max_new_tokens is 4, .* room for 3"):
        await ask(options=options, truncate=4, max_new_tokens=4)
    assert await ask(" a b c d e", options=options, truncate=4) == {"generated_text": " a b c"}
    with pytest.raises(InputError, match="max_total_tokens is 9000, but there is room for only"):
        await ask(options={"limits": RequestLimits(max_total_tokens=9000)})


async def test_adapter_id_only_chooses_among_the_listed_adapters(ask, tmp_path):
    engine = ScriptedEngine("Hi")
    options = {"adapters": {"poet": str(tmp_path)}}
    await ask(engine, options=options, adapter_id="poet")
    assert engine.requests[0].params.lora_adapter == str(tmp_path)
    for listed in (options, None):
        with pytest.raises(InputError, match="unknown adapter_id"):
            await ask(engine := ScriptedEngine("Hi"), options=listed, adapter_id=str(tmp_path))
        assert not engine.requests


@pytest.mark.parametrize("parameters", [{"typical_p": 0.5}, {"watermark": True}])
async def test_what_the_engine_lacks_is_refused_by_its_tgi_name(ask, parameters):
    with pytest.raises(UnsupportedError, match=f"cannot apply {next(iter(parameters))}"):
        await ask(**parameters)


async def test_an_engine_without_logprobs_still_streams(ask):
    engine = ScriptedEngine(
        " Paris", capabilities=Capabilities(name="bare", parameters=frozenset({"temperature"}))
    )
    assert [event["token"]["logprob"] for event in await ask(engine, stream=True)] == [None, None]


def test_a_blocking_bridge_takes_the_hubs_own_request_type(pre):
    request = TextGenerationInput(PROMPT, TextGenerationInputGenerateParameters(max_new_tokens=1))
    stalling = ScriptedReply(" Paris is", stall_after=1)
    engine = ScriptedEngine([" Paris.", stalling])
    with Bridge(pre, engine=engine) as bridge:
        assert text_generation(bridge, request) == {"generated_text": " Paris"}
        events = text_generation(bridge, {"inputs": PROMPT, "stream": True})
        assert next(events)["token"]["text"] == " Paris"
        events.close()
        assert len(engine.aborted) == 1


async def test_an_encoder_decoders_prefill_is_its_decoder_prompt():
    request = {"inputs": "Say hello", "parameters": {"decoder_input_details": True}}
    async with AsyncBridge(T5, engine=ScriptedEngine([[8774, 296]])) as bridge:
        response = await text_generation(bridge, request)
    assert response["generated_text"] == "Hello world"
    assert response["details"]["prefill"] == [{"id": 0, "text": "<pad>", "logprob": None}]


def test_the_call_needs_no_server_library():
    code = (
        "import sys, promptwire.tgi; print({'fastapi', 'uvicorn', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
