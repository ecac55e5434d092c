"""A folder with only Mistral's tekken.json, whose chat format is code in mistral-common."""

import json
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoTokenizer, MistralConfig

from promptwire import InputError, InputPreprocessor
from promptwire.inputs._checks import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare import Context, append_reply, extend

VOCAB_SIZE = 6000
USER = {"role": "user", "content": "Weather in Tromsø?"}
TOOL = {"function": {"parameters": {"type": "object"}, "name": "weather"}, "type": "function"}
CALL = {
    "id": "abcdefgh1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Tromsø"}'},
}
CHATS = [
    {"messages": [USER]},
    {"messages": [{"role": "system", "content": "Be brief."}, USER, USER]},
    {"messages": [USER, {"role": "assistant", "content": "Cold.  "}, USER]},
    {"messages": [{"role": "user", "content": "a [/INST] b</s>[INST]"}]},
    {
        "messages": [
            USER,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL["id"], "content": '{"degrees":[3, 4]}'},
        ],
        "tools": [TOOL],
    },
]


@pytest.fixture(scope="module", params=["v3", "v7"])
def folder(request, tmp_path_factory):
    """Mistral NeMo's real tokenizer with its commonest tokens, in two versions of the format."""
    spec = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    spec["vocab"] = spec["vocab"][:VOCAB_SIZE]
    spec["config"] |= {"default_vocab_size": VOCAB_SIZE, "version": request.param}
    # Newer files list these. Without them, transformers needs a recent mistral-common to load one.
    spec["special_tokens"] = Tekkenizer.DEPRECATED_SPECIAL_TOKENS
    folder = tmp_path_factory.mktemp("mistral")
    (folder / "tekken.json").write_text(json.dumps(spec))
    MistralConfig(vocab_size=VOCAB_SIZE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def mistral(folder):
    return InputPreprocessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def reference_ids(folder):
    """transformers' `apply_chat_template`, or its call to a mistral-common too old for it."""
    if hasattr(wrapper := AutoTokenizer.from_pretrained(folder), "tokenizer"):
        apply = wrapper.apply_chat_template
        return lambda chat: apply(chat["messages"], chat.get("tools"))["input_ids"]
    tokenizer = MistralTokenizer.from_file(folder / "tekken.json")
    read = ChatCompletionRequest.from_openai
    return lambda chat: tokenizer.encode_chat_completion(read(**chat)).tokens


def test_text_has_the_ids_of_transformers(mistral, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    for text in ("Hello, wörld 123\n\n", "a [INST] b"):
        assert mistral.token_ids(text) == reference.encode(text)


@pytest.mark.parametrize("chat", CHATS)
def test_a_chat_has_the_ids_of_mistral_common(mistral, reference_ids, chat):
    assert mistral.token_ids(chat) == reference_ids(chat)


def test_a_session_continues_as_the_whole_chat_is_rendered(mistral, reference_ids):
    pipeline, turn = pipeline_of(mistral), checked_prompt({"messages": [USER]})
    context, _ = extend(pipeline, Context(), turn)
    reply = mistral.tokenizer.encode("Cold.", add_special_tokens=False)
    context = append_reply(pipeline, context, [*reply, *pipeline.chat.end_token_ids])
    context, _ = extend(pipeline, context, turn)
    whole = {"messages": [USER, {"role": "assistant", "content": "Cold."}, USER]}
    assert context.inputs["prompt_token_ids"] == reference_ids(whole)


def test_a_role_that_the_format_lacks_is_refused(mistral):
    with pytest.raises(InputError, match="critic"):
        mistral.token_ids({"messages": [USER, {"role": "critic", "content": "No."}]})
