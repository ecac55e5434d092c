"""What long rollouts need of a session: seeds, interruption, forks at a turn, and overflow."""

import asyncio
import json
from pathlib import Path

import pytest
import torch

from promptwire import Bridge, Capabilities, ContextLengthError, InputError, SamplingParams
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.models import SMOLLM
from support.scripted import scripted, until

DATA = Path(__file__).parents[2] / "data"
END = 2
PREFILL = SamplingParams(max_tokens=0)
SYSTEM = {"role": "system", "content": "Be brief."}


def says(text, *before):
    return {"messages": [*before, {"role": "user", "content": text}]}


def record(session):
    return (
        *(session.token_ids, session.sampled_mask, session.logprobs, session.policy_versions),
        *(session.turns, session.messages, session.training_examples()),
    )


async def test_each_turn_and_fork_has_its_own_seed_and_the_tree_repeats(pre, tmp_path):
    async def seeds(seed, reload=False):
        async with scripted(pre, " x") as (bridge, engine):
            root = bridge.session(seed=seed)
            await root.complete("a")
            forks = [root.fork()]
            if reload:
                root.save(tmp_path / "root.json")
                root = await bridge.load_session(tmp_path / "root.json")
            forks += [root.fork(), forks[0].fork(), root.fork(turns=0)]
            for session in (root, root, *forks):
                await session.complete("a", SamplingParams(seed=1))
        return [request.params.seed for request in engine.requests]

    first = await seeds(7)
    assert first == await seeds(7, reload=True)
    assert len({*first, *await seeds(8)}) == 14
    assert await seeds(None) == [None] + [1] * 6


async def test_an_interrupted_turn_keeps_what_was_delivered_and_resumes(pre, reference_tokenizer):
    async with scripted(pre, [" one two three", " three"], engine={"chunk_size": 9}) as (bridge, _):
        session, deltas = bridge.session(), []
        async for delta in session.generate("a", SamplingParams(stop=" two!")):
            deltas.append((delta.text, delta.finish_reason))
            if len(deltas) == 2:
                session.interrupt()
                assert session.token_ids == reference_tokenizer.encode("a one two")
        assert deltas == [(" one", None), ("", None), (" two", "abort")]
        assert [(turn.text, turn.finish_reason) for turn in session.turns] == [
            (" one two", "abort")
        ]
        assert (await session.resume()).text == " three"
        with pytest.raises(InputError, match="nothing to resume"):
            await session.resume()
    assert session.token_ids == [*reference_tokenizer.encode("a one two three"), END]
    assert session.logprobs == [0, -1, -1, -1, -1]
    assert [(turn.text, turn.finish_reason) for turn in session.turns] == [
        (" one two three", "stop")
    ]


async def test_an_interrupt_at_any_moment_ends_a_whole_call_with_the_ids_so_far(pre):
    async with scripted(pre, lambda _: ScriptedReply([70, 71, 72], stall_after=2)) as (
        bridge,
        fake,
    ):
        lengths = set()
        for wait in range(1, 12):
            session = bridge.session()
            task = asyncio.create_task(session.complete([50]))
            await asyncio.sleep(0)
            if wait > 1:
                await until(lambda: fake.active)
                await asyncio.sleep(wait / 1000)
            session.interrupt()
            result = await task
            assert result.finish_reason == "abort"
            assert (
                session.token_ids
                == [50, *result.token_ids]
                == [50, 70, 71][: len(result.token_ids) + 1]
            )
            lengths.add(len(result.token_ids))
        assert {0, 2} <= lengths


def test_a_blocking_reader_may_interrupt_and_leave(pre):
    with Bridge(pre, engine=ScriptedEngine([[70, 71, 72]])) as bridge:
        session = bridge.session()
        for _ in session.generate([50]):
            session.interrupt()
            break
        session.interrupt()
    assert (session.token_ids, session.turns[0].finish_reason) == ([50, 70], "abort")


@pytest.mark.parametrize(
    ("text", "stop", "whole"), [("Say 🦜!", None, "Say 🦜!"), ("a b c d", " b c", "a")]
)
async def test_a_character_or_a_stop_string_may_span_a_resume(
    pre, reference_tokenizer, text, stop, whole
):
    ids = reference_tokenizer.encode(text)
    for cut in range(1, 3):
        async with scripted(pre, [ids, ids[cut:]]) as (bridge, _):
            session = bridge.session()
            await session.complete([50], SamplingParams(max_tokens=cut, stop=stop))
            await session.resume(SamplingParams(stop=stop))
        assert [(turn.text, turn.stop_reason) for turn in session.turns] == [(whole, stop)]


async def test_forks_of_a_prefilled_chat_each_sample_their_reply(pre, reference_tokenizer):
    chat = says("Hi", SYSTEM)
    prompt = reference_tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)
    async with scripted(pre, ["", "One", "Two"]) as (bridge, _):
        root = bridge.session()
        await root.complete(chat, PREFILL)
        for text in ("One", "Two"):
            fork = root.fork()
            result = await fork.resume()
            assert result.prompt_token_ids == prompt["input_ids"]
            assert fork.messages == [*chat["messages"], {"role": "assistant", "content": text}]
            assert (len(fork.turns), fork.matches_template) == (1, True)


@pytest.mark.parametrize("chunk", [says, str], ids=["chat", "text"])
async def test_a_fork_at_a_turn_equals_the_session_as_it_was_then(pre, tmp_path, chunk):
    async with scripted(pre, " x y") as (bridge, _):
        session, records = bridge.session(), []
        for i, max_tokens in enumerate([9, 0, 1, 9]):
            records.append(record(session))
            await bridge.update_weights({"w": torch.ones(1)}, f"v{i}")
            await session.complete(chunk(f"Turn {i}"), SamplingParams(max_tokens=max_tokens))
        session.save(tmp_path / "session.json")
        for source in (session, await bridge.load_session(tmp_path / "session.json")):
            assert [record(source.fork(turns=count)) for count in range(4)] == records
            again = source.fork(turns=3)
            await again.complete(chunk("Turn 3"))
            assert record(again) == record(session)
        with pytest.raises(InputError, match="turns is 5"):
            session.fork(turns=5)
    assert [v for v in session.policy_versions if v] == ["v0"] * 3 + ["v2"] + ["v3"] * 3


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "text"])
async def test_overflow_drops_many_turns_at_once_and_trains_on_each_id_once(tmp_path, is_chat):
    replies = [[100 + i] for i in range(40)]
    async with scripted(SMOLLM, replies, max_model_len=128) as (bridge, engine):
        session = bridge.session(on_overflow="drop_oldest_turns")
        for i in range(40):
            text = f"Turn {i} of a long one"
            chunk = says(text, *[SYSTEM][i:]) if is_chat else text
            await session.complete(chunk, SamplingParams(max_tokens=8))
        session.save(tmp_path / "session.json")
        assert record(await bridge.load_session(tmp_path / "session.json")) == record(session)
        assert (
            session.fork(turns=3).token_ids
            == session.training_examples()[0].token_ids[: session.turns[2].end]
        )
        decode = bridge.preprocessor.decode

    examples = session.training_examples()
    assert 2 < len(examples) <= 20
    assert examples[-1].token_ids == session.token_ids
    assert len({request.session_id for request in engine.requests}) == len(examples)
    assert len(engine.released) == len(examples) - 1
    trained = [t for e in examples for t, m in zip(e.token_ids, e.loss_mask, strict=True) if m]
    assert trained == [token for reply in replies for token in (*reply, END)]
    for turn, request in zip(session.turns, engine.requests, strict=True):
        assert (
            examples[turn.segment].token_ids[: turn.reply_start]
            == request.inputs["prompt_token_ids"]
        )
    if is_chat:
        assert len(session.messages) == 81
        assert session.matches_template
        for example in examples:
            assert decode(example.token_ids).startswith("system\nBe brief.\nuser\nTurn ")
            for index in set(example.message_index) - {-1}:
                own = [
                    t
                    for t, i in zip(example.token_ids, example.message_index, strict=True)
                    if i == index
                ]
                assert decode(own) == session.messages[index]["content"]


async def test_a_full_session_that_truncates_names_the_true_limit_and_cause():
    async with scripted(SMOLLM, lambda _: [70] * 200, max_model_len=128) as (bridge, _):
        session = bridge.session()
        await session.complete([50] * 100)
        with pytest.raises(
            ContextLengthError, match="has 128 tokens.*holds 128.*on_overflow"
        ) as raised:
            await session.complete([51] * 5, truncate="left")
    assert (raised.value.length, raised.value.limit) == (133, 128)


async def test_a_session_that_would_record_nan_warns_when_it_opens(pre):
    plain = Capabilities(name="plain", parameters=frozenset())
    async with scripted(pre, "", engine={"capabilities": plain}) as (bridge, _):
        with pytest.warns(UserWarning, match="logprobs will be NaN, as the plain engine"):
            bridge.session()


@pytest.mark.parametrize("name", ["session-v1-chat.json", "session-v1-embeds.json"])
async def test_a_version_1_file_has_every_new_member_and_saves_as_version_2(pre, tmp_path, name):
    async with scripted(pre, "") as (bridge, _):
        session = await bridge.load_session(DATA / name)
        assert session.fork(turns=1).token_ids == session.token_ids[: session.turns[0].end]
        assert session.policy_versions == [None] * len(session.token_ids)
        session.save(tmp_path / name)
        assert record(await bridge.load_session(tmp_path / name)) == record(session)
    assert json.loads((tmp_path / name).read_bytes())["version"] == 2


async def test_checking_a_turn_gives_its_whole_context_and_changes_nothing(pre):
    async with scripted(pre, lambda _: [70]) as (bridge, engine):
        session = bridge.session()
        await session.complete([50])
        assert (await session.check([51]))["prompt_token_ids"] == [50, 70, END, 51]
        with pytest.raises(InputError, match="is 99999"):
            await session.check([99999])
    assert (session.token_ids, len(engine.requests)) == ([50, 70, END], 1)
