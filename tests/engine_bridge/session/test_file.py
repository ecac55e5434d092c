import hashlib
import json
import os
from pathlib import Path

import pytest

from promptwire import InputError, SamplingParams
from promptwire.testing import ScriptedReply
from support.equality import comparable
from support.media import QUICK, draw_shape
from support.models import GPT2, SMOLVLM
from support.scripted import scripted

DATA = Path(__file__).parents[2] / "data"
SAVED_CHAT = DATA / "session-v1-chat.json"
MESSAGES = [
    {"role": "user", "content": "Name a café."},
    {"role": "assistant", "content": "Café Central"},
    {"role": "user", "content": "Where is it?"},
]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: b"\xef\xbb\xbf\r\n" + text.replace("\n", "\r\n").encode() + b"\r\n\r\n",
    ],
    ids=["as saved", "with a BOM, CRLF and blank lines"],
)
async def test_a_version_1_chat_opens_and_goes_on(pre, reference_tokenizer, tmp_path, resave):
    path = tmp_path / "session.json"
    path.write_bytes(resave(SAVED_CHAT.read_text(encoding="utf-8")))
    async with scripted(pre, "Vienna") as (bridge, engine):
        session = await bridge.load_session(path)
        [turn] = session.turns
        assert (turn.text, set(turn.logprobs)) == ("Café Central", {-0.25})
        result = await session.complete({"messages": MESSAGES[2:]})
        assert session.matches_template
    expected = reference_tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert result.prompt_token_ids == expected["input_ids"]
    assert engine.requests[0].inputs["cache_salt"] == "team-a"


async def test_a_version_1_session_of_ids_and_embeddings_opens(pre):
    async with scripted(pre, "") as (bridge, _):
        session = await bridge.load_session(DATA / "session-v1-embeds.json")
    assert session.token_ids == [50, 70, 2, -1, 71, 2]
    assert session.sampled_mask == [False, True, True, False, True, True]
    assert session.inputs["prompt_embeds"][3].tolist() == list(range(576))


async def test_a_session_with_an_image_comes_back_whole(tmp_path):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": draw_shape("red")}}
    reply = ScriptedReply("Red", logprob=float("-inf"))
    async with scripted(SMOLVLM, [reply]) as (bridge, _):
        session = bridge.session()
        await session.complete(prompt | {"mm_processor_kwargs": QUICK}, SamplingParams())
        session.save(tmp_path / "session.json")
        loaded = await bridge.load_session(tmp_path / "session.json")
    assert comparable(loaded.inputs) == comparable(session.inputs)
    assert loaded.logprobs == session.logprobs


async def test_an_empty_session_keeps_its_salt(pre, tmp_path):
    async with scripted(pre, "") as (bridge, engine):
        bridge.session("mine").save(tmp_path / "session.json")
        await (await bridge.load_session(tmp_path / "session.json")).complete("a")
    assert engine.requests[0].inputs["cache_salt"] == "mine"


async def test_another_tokenizer_is_refused():
    async with scripted(GPT2, "") as (bridge, _):
        with pytest.raises(InputError, match="SmolLM2.*gpt2.* differs"):
            await bridge.load_session(SAVED_CHAT)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format="other"), "no saved session"),
        (lambda d: d.update(version=3), "version 3.*upgrade"),
        (lambda d: d.pop("turns"), "has no 'turns'"),
        (lambda d: d.update(turns=[]), "the turns end at 0"),
        (lambda d: d.update(chat=3), "chat"),
        (lambda d: d.update(cache_salt="other"), "cache_salt"),
        (lambda d: d["inputs"]["prompt_token_ids"].insert(0, 99999), r"\[0\] is 99999"),
        (lambda d: d["turns"][0].update(start=1), r"turns\[0\].start"),
        (lambda d: d["turns"][0].update(finish_reason=[]), "finish_reason"),
        (lambda d: d["turns"][0]["logprobs"].pop(), r"turns\[0\].logprobs must be"),
    ],
)
async def test_a_damaged_file_is_refused_with_its_name(pre, tmp_path, edit, message):
    document = json.loads(SAVED_CHAT.read_bytes())
    edit(document)
    (tmp_path / "bad.json").write_text(json.dumps(document))
    async with scripted(pre, "") as (bridge, _):
        with pytest.raises(InputError, match=f"bad.json: .*{message}"):
            await bridge.load_session(tmp_path / "bad.json")


async def test_a_failed_save_leaves_the_earlier_file(pre, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "session.json"
    path.write_text("earlier")
    async with scripted(pre, "") as (bridge, _):
        monkeypatch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match="session.json"):
            bridge.session().save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


async def test_a_version_2_chat_opens_with_its_segments_seed_and_versions(pre):
    async with scripted(pre, ".") as (bridge, engine):
        session = await bridge.load_session(DATA / "session-v2-chat.json")
        assert [turn.segment for turn in session.turns] == [0, 0, 0, 1]
        assert [message["content"] for message in session.messages][-3:] == [
            "Fine.",
            "Question 3",
            "Fine",
        ]
        first, second = session.training_examples()
        assert [v for v in first.policy_versions + second.policy_versions if v] == ["step-1"] * 4
        assert session.fork(turns=2).token_ids == first.token_ids[:39]
        assert (await session.resume()).message["content"] == "Fine."
    # A seed that was saved must give the same noise in every release.
    digest = hashlib.sha256(b"(7, None, 3, 21)").digest()
    assert engine.requests[0].params.seed == int.from_bytes(digest[:8]) >> 1
