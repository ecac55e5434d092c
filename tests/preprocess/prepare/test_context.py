import copy

import pytest
import torch

from promptwire import ContextLengthError, InputError, UnsupportedError
from promptwire.inputs._checks.processed import checked_request
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare.context import Context, append_reply, extend, restore


def grown(pre, *chunks, context=None, **options):
    context = context or Context()
    for chunk in chunks:
        context, _ = extend(pipeline_of(pre), context, checked_request(chunk), **options)
    return context


def test_only_the_first_chunk_gets_a_bos_or_a_leading_space(llama):
    ids = grown(llama, "The", " object", "ive").inputs["prompt_token_ids"]
    assert llama.tokenizer.decode(ids) == llama.tokenizer.decode(llama.token_ids("The objective"))
    assert ids.count(1) == 1


def test_a_context_is_never_changed_by_what_grows_from_it(llama):
    base = grown(llama, [5, 6])
    before = copy.deepcopy(base)
    replied = append_reply(pipeline_of(llama), base, [7])
    assert grown(llama, [8], context=replied).inputs["prompt_token_ids"] == [5, 6, 7, 8]
    assert grown(llama, [9], context=base).inputs["prompt_token_ids"] == [5, 6, 9]
    assert base == before


def test_ids_and_embeddings_mix(llama):
    rows = torch.ones(2, 32)
    context = grown(llama, [5], {"prompt_embeds": rows})
    inputs = append_reply(pipeline_of(llama), context, [6]).inputs
    assert inputs["prompt_token_ids"] == [5, -1, -1, 6]
    assert inputs["prompt_embeds"].sum(1).tolist() == [0, 32, 32, 0]
    assert llama.preprocess(inputs)["prompt_token_ids"] == [5, -1, -1, 6]
    assert llama.preprocess(inputs, max_length=1, truncate="left") == {
        "type": "token",
        "prompt_token_ids": [6],
        "truncated_tokens": 3,
    }


def test_token_types_go_on_with_the_last_one(llama):
    context = grown(llama, [4], {"prompt_token_ids": [5, 6], "token_type_ids": [0, 1]}, [7])
    assert context.inputs["token_type_ids"] == [0, 0, 1, 1]
    with pytest.raises(InputError, match="token_type_ids and embeddings"):
        grown(llama, {"prompt_embeds": torch.ones(1, 32)}, context=context)


def test_the_first_turn_fixes_the_salt(llama):
    salted = {"prompt": "a", "cache_salt": "s"}
    context = append_reply(pipeline_of(llama), grown(llama, salted, "b", salted), [5])
    assert context.inputs["cache_salt"] == "s"
    assert grown(llama, "a", context=Context(cache_salt="t")).inputs["cache_salt"] == "t"
    for other in (grown(llama, "a"), Context(cache_salt="t")):
        with pytest.raises(InputError, match="salt is fixed"):
            grown(llama, salted, context=other)


def test_a_total_that_does_not_fit_is_refused_with_both_lengths(llama):
    with pytest.raises(ContextLengthError, match=r"makes 12, but .* is 10") as caught:
        grown(llama, [5] * 6, [6] * 6, limit=10, max_length=6)
    assert (caught.value.length, caught.value.limit) == (12, 10)


def test_truncation_cuts_the_chunk_to_the_room_left(llama):
    pipeline, chunk = pipeline_of(llama), checked_request([6, 7, 8, 9])
    context, prepared = extend(pipeline, grown(llama, [5] * 3), chunk, limit=5, truncate="left")
    assert context.inputs == {"type": "token", "prompt_token_ids": [5, 5, 5, 8, 9]}
    assert prepared.inputs["truncated_tokens"] == 2
    with pytest.raises(ContextLengthError, match="no room"):
        extend(pipeline, context, chunk, limit=5, truncate="left")


def test_only_new_text_is_tokenized(pre, monkeypatch):
    pipeline, seen = pipeline_of(pre), []
    context = grown(pre, {"messages": [{"role": "user", "content": "old words"}]})
    context = append_reply(pipeline, context, pre.token_ids("old reply<|im_end|>"))
    encoder = pipeline.tokenizer._encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: seen.append(text) or encode(text))
    grown(pre, {"messages": [{"role": "user", "content": "new words"}]}, "raw", context=context)
    assert "new words" in "".join(seen)
    assert "old" not in "".join(seen)


def test_a_truncated_chat_chunk_leaves_a_session_that_follows_the_template(pre):
    pipeline = pipeline_of(pre)
    roles = ["user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"text {i} " * 5} for i, role in enumerate(roles)]
    context = grown(pre, {"messages": messages}, max_length=60, truncate="left")
    ids = context.inputs["prompt_token_ids"]
    assert ids == pre.token_ids({"messages": messages[-1:]})
    assert pipeline.chat.matches_template(context.chat, ids)


def test_a_restored_context_is_checked_against_the_model(llama):
    pipeline = pipeline_of(llama)
    saved = grown(llama, {"prompt": "a", "cache_salt": "s"})
    assert restore(pipeline, saved.inputs, "s", None) == saved
    for ids, salt, message in (([2000], "s", "2000"), ([5] * 65, "s", "65"), ([5], "t", "salt")):
        with pytest.raises(InputError, match=message):
            restore(pipeline, {**saved.inputs, "prompt_token_ids": ids}, salt, None)


def test_an_encoder_decoder_model_has_no_sessions(t5):
    with pytest.raises(UnsupportedError, match="encoder-decoder"):
        grown(t5, "a")
