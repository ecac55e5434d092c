import asyncio
import dataclasses
import pickle
import threading

import pytest
import torch

from promptwire import (
    AsyncBridge,
    Capabilities,
    ContextLengthError,
    EngineError,
    EngineOutput,
    InputError,
    InputPreprocessor,
    SamplingParams,
    UnsupportedError,
)
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.media import draw_shape
from support.media_families import family, image_prompt, reference
from support.models import CROSS_ENCODER, SMOLLM, T5
from support.scripted import scripted, until
from support.tiny_media import save_tiny_llava

REPLY = " Paris is large. Rome is old."
END = 2
STALL = ScriptedReply(REPLY, stall_after=1)


async def test_a_result_has_the_end_token_among_its_ids_but_not_in_its_text(
    pre, reference_tokenizer
):
    async with scripted(pre, REPLY) as (bridge, _):
        result = await bridge.complete("Hi")
    assert result.prompt_token_ids == reference_tokenizer.encode("Hi")
    assert result.token_ids == [*reference_tokenizer.encode(REPLY), END]
    assert (result.text, result.finish_reason, result.stop_reason) == (REPLY, "stop", None)
    assert result.logprobs is None
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
@pytest.mark.parametrize(
    ("fields", "text", "count", "finish", "reason"),
    [
        ({"stop": "large. Ro"}, " Paris is ", 5, "stop", "large. Ro"),
        (
            {"stop": "large. Ro", "include_stop_str_in_output": True},
            " Paris is large. Ro",
            5,
            "stop",
            "large. Ro",
        ),
        ({"stop": "old.!"}, REPLY, 9, "stop", None),
        ({"stop": "is larger", "max_tokens": 3}, " Paris is large", 3, "length", None),
        ({"stop": "large", "max_tokens": 3}, " Paris is ", 3, "stop", "large"),
        ({"stop": " is", "min_tokens": 2}, " Paris is large. Rome", 6, "stop", " is"),
        ({"stop_token_ids": [30]}, " Paris is large", 4, "stop", 30),
        ({"ignore_eos": True, "max_tokens": 10}, REPLY + " Paris", 10, "length", None),
        ({"max_tokens": 0}, "", 0, "length", None),
    ],
)
async def test_a_reply_ends_in_one_place_however_the_engine_groups_its_ids(
    pre, chunk_size, fields, text, count, finish, reason
):
    params = SamplingParams(logprobs=2, **fields)
    async with scripted(pre, REPLY, engine={"chunk_size": chunk_size}) as (bridge, _):
        result = await bridge.complete("Hi", params)
        deltas = [delta async for delta in bridge.generate("Hi", params)]
    assert (result.text, result.finish_reason, result.stop_reason) == (text, finish, reason)
    assert len(result.token_ids) == len(result.logprobs) == len(result.top_logprobs) == count
    assert "".join(delta.text for delta in deltas) == text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [finish]


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
async def test_a_prompt_that_ends_inside_a_character_gets_that_character_whole(
    pre, reference_tokenizer, chunk_size
):
    ids = reference_tokenizer.encode("Say 🦜 and 鸚鵡 twice")
    cut = next(n for n in range(len(ids)) if "\ufffd" in reference_tokenizer.decode(ids[:n]))
    async with scripted(pre, [ids[cut:]], engine={"chunk_size": chunk_size}) as (bridge, _):
        texts = [delta.text async for delta in bridge.generate(ids[:cut])]
    shown = reference_tokenizer.decode(ids[:cut]).rstrip("\ufffd")
    assert shown + "".join(texts) == "Say 🦜 and 鸚鵡 twice"


async def test_a_stop_string_aborts_the_request_without_waiting_for_the_reader(pre):
    async with scripted(pre, REPLY) as (bridge, engine):
        stream = bridge.generate("Hi", SamplingParams(stop="large"))
        await anext(stream)
        await until(lambda: engine.aborted)
        assert [delta async for delta in stream][-1].stop_reason == "large"


async def test_n_gives_each_output_its_own_request_and_seed(pre):
    async with scripted(pre, lambda request: f" {request.params.seed}") as (bridge, engine):
        result = await bridge.complete("Hi", SamplingParams(n=3, seed=7))
    assert [(out.index, out.text) for out in result.outputs] == [(0, " 7"), (1, " 8"), (2, " 9")]
    assert len({request.request_id for request in engine.requests}) == 3


@pytest.mark.parametrize(("seed", "seeds"), [(-1, [2**63 - 1, 0]), (2**64 - 1, [2**63 - 1, 0])])
async def test_an_engines_seed_always_fits_in_63_bits(pre, seed, seeds):
    async with scripted(pre, REPLY) as (bridge, engine):
        await bridge.complete("Hi", SamplingParams(n=2, seed=seed))
    assert [request.params.seed for request in engine.requests] == seeds


async def test_a_chat_also_ends_at_the_token_that_closes_a_turn_in_its_template(
    reference_tokenizer,
):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<filename>{% endfor %}"
    closer = reference_tokenizer.convert_tokens_to_ids("<filename>")
    async with scripted(SMOLLM, lambda _: [70, closer, 71], chat_template=template) as (bridge, _):
        chat = await bridge.complete({"messages": [{"role": "user", "content": "Hi"}]})
        text = await bridge.complete("Hi")
    assert (chat.token_ids, chat.stop_reason) == ([70, closer], None)
    assert text.token_ids == [70, closer, 71, END]


async def test_a_request_that_the_bridge_refuses_binds_no_uuid(tmp_path):
    def prompt(image):
        media = {"multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": "photo"}}
        return {"prompt": "<image>", **media}

    async with scripted(save_tiny_llava(tmp_path), REPLY) as (bridge, _):
        with pytest.raises(InputError, match="stop_token_ids"):
            await bridge.complete(prompt(draw_shape("red")), SamplingParams(stop_token_ids=[10**6]))
        with pytest.raises(InputError, match="send the data again"):
            await bridge.complete(prompt(None))


async def test_one_failed_output_aborts_its_siblings(pre):
    async with scripted(pre, [STALL, ScriptedReply(REPLY, fail_after=3)]) as (bridge, engine):
        with pytest.raises(EngineError, match="failed after 3 ids"):
            await bridge.complete("Hi", SamplingParams(n=2))
        assert engine.aborted == engine.requests[:1]


async def test_a_bad_word_is_banned_with_and_without_its_space(pre, reference_tokenizer):
    async with scripted(pre, REPLY) as (bridge, engine):
        await bridge.complete("Hi", SamplingParams(bad_words=["Madrid"]))
    spellings = [tuple(reference_tokenizer.encode(text)) for text in ("Madrid", " Madrid")]
    assert list(engine.requests[0].bad_words_ids) == spellings


async def test_arguments_are_copied_at_the_call_and_not_when_it_is_awaited(pre):
    async with scripted(pre, REPLY) as (bridge, engine):
        ids = [5, 6]
        calls = bridge.complete(ids), anext(bridge.generate(ids)), bridge.complete_batch([ids])
        ids[0] = 9
        await asyncio.gather(*calls)
        await until(lambda: not engine.active)
    assert [request.inputs["prompt_token_ids"] for request in engine.requests] == [[5, 6]] * 3


async def test_a_dict_a_tensor_and_an_image_are_copied_at_the_call():
    rows, image = torch.ones(2, family("llava").model.hidden_size), draw_shape("red")
    prompts = [{"prompt": "a", "cache_salt": "s"}, {"prompt_embeds": rows}, image_prompt(image)]
    async with scripted(family("llava"), REPLY) as (bridge, engine):
        calls = [bridge.complete(prompt) for prompt in prompts]
        prompts[0].clear(), rows.zero_(), image.paste("blue", (0, 0, 99, 99))
        for call in calls:
            await call
    text, embeds, media = (request.inputs for request in engine.requests)
    assert text["cache_salt"] == "s"
    assert embeds["prompt_embeds"].eq(1).all()
    assert media["mm_data"]["image"] == [draw_shape("red")]


async def test_a_salt_on_any_kind_of_prompt_reaches_the_engine():
    prompts = [
        {"prompt": "a"},
        {"prompt_token_ids": [5]},
        {"prompt_embeds": torch.ones(1, family("llava").model.hidden_size)},
        {"messages": [{"role": "user", "content": "a"}]},
        {"data": {"messages": [{"role": "user", "content": "a"}]}, "data_format": "openai-chat"},
        image_prompt(draw_shape()),
        {"type": "token", "prompt_token_ids": [5]},
    ]
    async with scripted(family("llava"), REPLY) as (bridge, engine):
        await bridge.complete_batch([prompt | {"cache_salt": "s"} for prompt in prompts])
    assert [request.inputs["cache_salt"] for request in engine.requests] == ["s"] * len(prompts)


async def test_a_salt_on_either_side_of_a_pair_reaches_the_engine():
    pair = {"encoder_prompt": "a", "decoder_prompt": "b"}
    async with scripted(T5, REPLY) as (bridge, engine):
        for side in pair:
            await bridge.complete(pair | {side: {"prompt": "c", "cache_salt": side}})
            assert [half["cache_salt"] for half in engine.requests[-1].inputs.values()] == [
                side
            ] * 2


async def test_processed_inputs_reach_the_engine_expanded_once():
    processor, prompt = reference("llava"), image_prompt(draw_shape())
    async with scripted(family("llava"), REPLY) as (bridge, engine):
        await bridge.complete(await bridge.preprocess(prompt))
    inputs = engine.requests[0].inputs
    expected = processor(text=prompt["prompt"], images=[draw_shape()])["input_ids"][0]
    assert inputs["prompt_token_ids"] == expected
    assert inputs["unexpanded_token_ids"] == processor.tokenizer.encode(prompt["prompt"])


async def test_a_misspelt_option_of_a_call_suggests_the_near_name(pre):
    async with scripted(pre, REPLY) as (bridge, _):
        for call in (bridge.complete, bridge.generate, bridge.score, bridge.session().complete):
            with pytest.raises(InputError, match="did you mean 'max_length'"):
                call("a", max_lenght=5)
        with pytest.raises(InputError, match="did you mean 'pin'"):
            await bridge.load_session("session.json", pinn=True)


async def test_a_bad_prompt_raises_when_awaited_so_gather_can_collect_it(pre):
    async with scripted(pre, REPLY) as (bridge, _):
        calls = bridge.complete({"promt": "a"}), bridge.complete("a")
        bad, good = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(bad, InputError)
    assert good.text == REPLY


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ({"type": "token", "prompt_token_ids": [49152]}, None, r"\[0\] is 49152"),
        ({"type": "embeds", "prompt_embeds": torch.ones(1, 5)}, None, "576"),
        ("a", SamplingParams(stop_token_ids=[1, 49152]), r"stop_token_ids\[1\] is 49152"),
        ("a", SamplingParams(logit_bias={49152: 1}), "logit_bias has the id 49152"),
        ("a", SamplingParams(logprobs=50000), "only 49152 ids"),
        ("a", SamplingParams(structured_outputs={"regex": "a"}, ignore_eos=True), "ignore_eos"),
        ("a", {"max_tokens": 1}, "must be a SamplingParams"),
    ],
)
async def test_a_bad_request_never_reaches_the_engine(pre, prompt, params, message):
    async with scripted(pre, REPLY) as (bridge, engine):
        for method in (bridge.complete, bridge.check):
            with pytest.raises(InputError, match=message):
                await method(prompt, params)
        assert not engine.requests
        assert (await bridge.complete("a")).text == REPLY


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ({"prompt": "a", "cache_salt": "s"}, {}, "cache_salt"),
        ({"prompt_embeds": torch.ones(1, 576)}, {}, "cannot take prompt_embeds; switch them on"),
        ({"prompt_token_ids": [1], "token_type_ids": [0]}, {}, "token_type_ids"),
        ("a", {"top_k": 3, "seed": 0}, "cannot apply seed, top_k"),
        ("a", {"logprobs": 6}, "gives at most 5"),
        ("a", {"extra_args": {"num_beam": 2}}, "did you mean 'num_beams'"),
    ],
)
async def test_what_an_engine_does_not_declare_is_refused(pre, prompt, fields, message):
    plain = Capabilities(
        name="plain",
        parameters=frozenset({"logprobs"}),
        extra_args=frozenset({"num_beams"}),
        max_logprobs=5,
        refusals={"embeds": "switch them on"},
    )
    async with scripted(pre, REPLY, engine={"capabilities": plain}) as (bridge, engine):
        with pytest.raises(UnsupportedError, match=message):
            await bridge.complete(prompt, SamplingParams(**fields))
        assert not engine.requests


async def test_a_reply_gets_the_room_that_the_engines_context_leaves(pre):
    small = Capabilities(name="small", max_model_len=10)
    async with scripted(pre, REPLY, engine={"capabilities": small}) as (bridge, _):
        result = await bridge.complete([5] * 8)
        assert (len(result.token_ids), result.finish_reason) == (2, "length")
        with pytest.raises(ContextLengthError) as raised:
            await bridge.complete([5] * 10)
        assert (raised.value.length, raised.value.limit) == (10, 10)
        assert (await bridge.complete([5] * 10, SamplingParams(max_tokens=0))).token_ids == []

        cut = await bridge.complete(range(20, 40), SamplingParams(max_tokens=3), truncate="left")
        assert (cut.prompt_token_ids, cut.truncated_tokens) == (list(range(33, 40)), 13)
        assert len(cut.token_ids) == 3


async def test_a_batch_keeps_its_order_and_is_checked_whole_before_any_is_sent(pre):
    def echo(request):
        ids = request.inputs["prompt_token_ids"]
        return ScriptedReply(ids, delay=0.01 / len(ids))

    async with scripted(pre, echo) as (bridge, engine):
        with pytest.raises(InputError, match=r"prompts\[1\].prompt_token_ids\[0\] is 99999"):
            await bridge.complete_batch(["a", [99999]])
        with pytest.raises(InputError, match="list of prompts"):
            await bridge.complete_batch("abc")
        with pytest.raises(InputError, match="2 prompts, but 1 SamplingParams"):
            await bridge.complete_batch(["a", "b"], [SamplingParams()])
        assert not engine.requests
        params = [None, SamplingParams(max_tokens=2)]
        results = await bridge.complete_batch(["one", "two three four"], params)
    assert [result.text for result in results] == ["one", "two three"]


async def test_a_failure_in_a_batch_aborts_the_rest(pre):
    async with scripted(pre, [STALL, RuntimeError("out of memory")]) as (bridge, engine):
        with pytest.raises(EngineError, match="RuntimeError: out of memory") as raised:
            await bridge.complete_batch(["a", "b"])
        assert isinstance(raised.value.__cause__, RuntimeError)
        assert len(engine.aborted) == 1


async def test_closing_or_cancelling_a_reader_aborts_its_request(pre):
    async with scripted(pre, [STALL, STALL, REPLY]) as (bridge, engine):
        stream = bridge.generate("a")
        await anext(stream)
        await stream.aclose()
        assert len(engine.aborted) == 1

        task = asyncio.create_task(bridge.complete("a"))
        await until(lambda: engine.active)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert len(engine.aborted) == 2
        assert (await bridge.complete("a")).text == REPLY


@pytest.mark.parametrize("end", ["kill", "close"])
async def test_a_reader_gets_an_error_when_the_engine_dies_or_the_bridge_closes(pre, end):
    async with scripted(pre, [STALL]) as (bridge, engine):
        task = asyncio.create_task(bridge.complete("a"))
        await until(lambda: engine.active)
        engine.kill() if end == "kill" else await bridge.aclose()
        for call in (task, bridge.complete("a")):
            with pytest.raises(EngineError, match="has died" if end == "kill" else "is closed"):
                await call
    assert engine.closed


async def test_a_request_past_the_timeout_is_aborted(pre):
    async with scripted(pre, [STALL], timeout=0.05) as (bridge, engine):
        with pytest.raises(EngineError, match="timeout of 0.05 s"):
            await bridge.complete("a")
        assert engine.aborted


class Replaying(ScriptedEngine):
    def __init__(self, *outputs):
        super().__init__("")
        self.outputs = outputs

    async def generate(self, request):
        for output in self.outputs:
            yield output


async def test_an_engine_that_breaks_the_protocol_is_an_engine_error(pre):
    async with AsyncBridge(pre, engine=Replaying(EngineOutput(token_ids=[50]))) as bridge:
        with pytest.raises(EngineError, match="ended unfinished"):
            await bridge.complete("a")
        with pytest.raises(EngineError, match="0 logprobs for 1 ids"):
            await bridge.complete("a", SamplingParams(logprobs=0))


async def test_a_cache_count_that_comes_after_the_end_token_is_kept(pre):
    outputs = EngineOutput(token_ids=[50, END]), EngineOutput(finish_reason="stop", cached_tokens=4)
    async with AsyncBridge(pre, engine=Replaying(*outputs)) as bridge:
        assert (await bridge.complete("a")).cached_tokens == 4


async def test_preprocessing_runs_off_the_loop_and_a_plugin_sees_the_result():
    class Plugin:
        def pre_process(self, data):
            self.thread = threading.current_thread()
            return data["question"]

        def post_process(self, result):
            return {"answer": result.text}

    plugin = Plugin()
    async with scripted(SMOLLM, REPLY, io_processors={"qa": plugin}) as (bridge, _):
        result = await bridge.complete({"data": {"question": "Hi"}, "data_format": "qa"})
    assert result.data == {"answer": REPLY}
    assert plugin.thread is not threading.current_thread()


async def test_the_bridges_own_parameters_serve_a_call_that_has_none(pre):
    async with scripted(pre, REPLY, sampling_params=SamplingParams(max_tokens=1)) as (bridge, _):
        assert (await bridge.complete("a")).text == " Paris"
        assert (await bridge.complete("a", SamplingParams())).text == REPLY


async def test_a_model_is_refused_the_task_that_it_was_not_made_for(pre):
    async with scripted(pre, REPLY) as (bridge, _):
        with pytest.raises(UnsupportedError, match="no cross encoder"):
            await bridge.score("a", ["b"])
    async with scripted(InputPreprocessor.from_pretrained(CROSS_ENCODER), REPLY) as (bridge, _):
        with pytest.raises(UnsupportedError, match=r"use score\(\)"):
            await bridge.complete("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engin": "vllm"}, "did you mean 'engine'"),
        ({"engine": "vlm"}, "did you mean 'vllm'"),
        ({"engine": 3}, "engine must be"),
        ({"dtype": "float23"}, "did you mean 'float32'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"max_model_len": 9}, "ready preprocessor"),
        ({"engine": ScriptedEngine(""), "engine_options": {"a": 1}}, "ready engine"),
    ],
)
def test_a_bad_option_is_refused_before_anything_loads(pre, options, message):
    with pytest.raises(InputError, match=message):
        AsyncBridge(pre, **options)


def test_a_bridge_on_a_second_event_loop_says_so(pre):
    bridge = AsyncBridge(pre, engine=ScriptedEngine(REPLY))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(bridge.complete("a")).text == REPLY
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        with pytest.raises(EngineError, match="another event loop"):
            runner.run(bridge.complete("a"))
        runner.run(bridge.aclose())


async def test_prompt_logprobs_come_with_no_reply(pre):
    async with scripted(pre, REPLY) as (bridge, _):
        result = await bridge.complete([5, 6, 7], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert dataclasses.astuple(result.outputs[0])[:3] == ("", [], "length")
    assert result.prompt_logprobs == [None, -1.0, -1.0]
