import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from promptwire.engine_bridge._request.stop_strings import StopStrings
from promptwire.preprocess._tokenize import Detokenizer
from promptwire.preprocess._tokenize.tokenizer import TextTokenizer
from support.models import SMOLLM, T5

TEXT = st.text(st.sampled_from("ab  \n.é中文🙂") | st.characters(codec="utf-8"), max_size=30)


def byte_fallback_tokenizer():
    """As Llama 2's: a dummy space in front, and bytes for what is not in the vocabulary."""
    pieces = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=[SMOLLM, T5, "byte-fallback"])
def tokenizer(request):
    if request.param == "byte-fallback":
        return TextTokenizer(byte_fallback_tokenizer())
    return TextTokenizer(AutoTokenizer.from_pretrained(request.param))


def decode(tokenizer, ids):
    return tokenizer.reference.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def stream(tokenizer, prompt, reply):
    text = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    return [*(text.add(token) for token in reply), text.flush()]


@given(text=TEXT, data=st.data())
def test_a_reply_is_the_text_after_the_prompts_whole_characters(tokenizer, text, data):
    ids = tokenizer.reference.encode(text, add_special_tokens=False)
    cut = data.draw(st.integers(0, len(ids)))
    whole = decode(tokenizer, ids)
    # SmolLM2 has no id for a few bytes, so some texts do not decode to whole characters.
    assume("\ufffd" not in whole)
    shown = max((decode(tokenizer, ids[:n]).rstrip("\ufffd") for n in range(cut + 1)), key=len)
    assert "".join(stream(tokenizer, ids[:cut], ids[cut:])) == whole[len(shown) :]


def test_every_cut_through_a_run_of_bytes_loses_and_repeats_nothing():
    tokenizer = TextTokenizer(byte_fallback_tokenizer())
    text = "中文" * 4
    ids = tokenizer.reference.encode(text, add_special_tokens=False)
    for cut in range(1, len(ids)):
        assert "".join(stream(tokenizer, ids[:cut], ids[cut:])) == text[(cut - 1) // 3 :]


@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=20))
def test_any_ids_give_the_one_shot_text(pre, ids):
    tokenizer = pre._pipeline.tokenizer
    assert "".join(stream(tokenizer, tokenizer.encode("Hi"), ids)) == decode(tokenizer, ids)


def test_the_space_after_embedding_rows_is_kept(tokenizer):
    reply = tokenizer.reference.encode("b a", add_special_tokens=False)[-1:]
    assert "".join(stream(tokenizer, [-1, -1], reply)).endswith("a")
    before = tokenizer.reference.encode("b a", add_special_tokens=False)[:-1]
    assert stream(tokenizer, [-1, -1], reply) == stream(tokenizer, before, reply)


def test_an_id_that_the_tokenizer_lacks_has_no_text():
    tokenizer = TextTokenizer(AutoTokenizer.from_pretrained(T5))
    hello, world = tokenizer.reference.encode("Hello world", add_special_tokens=False)
    assert stream(tokenizer, [0], [hello, 32110, world]) == ["Hello", "", " world", ""]


@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
@example(pieces=["ca", "bc"], stops=["ab"])
def test_text_ends_before_the_first_stop_string_and_nothing_else_is_lost(pieces, stops):
    expected = ""
    for piece in pieces:
        expected += piece
        if starts := [expected.find(stop) for stop in stops if stop in expected]:
            expected = expected[: min(starts)]
            break

    watcher, shown = StopStrings(stops, keep_stop=False), ""
    for piece in pieces:
        text, stop = watcher.add(piece, may_stop=True)
        shown += text
        if stop:
            break
    assert shown + watcher.flush() == expected


def test_only_what_could_become_a_stop_string_is_held_back():
    watcher = StopStrings(["END"], keep_stop=False)
    shown = [watcher.add(piece, may_stop=True)[0] for piece in ("a E", "N", "x EN")]
    assert shown == ["a ", "", "ENx "]


@given(pieces=st.lists(st.sampled_from(["\ufffd", "\ufffd" * 9, "中", "a", " " * 20]), max_size=12))
def test_long_runs_of_replacement_characters_and_spaces_give_the_one_shot_text(tokenizer, pieces):
    prompt = tokenizer.reference.encode("a", add_special_tokens=False)
    ids = tokenizer.reference.encode("b" + "".join(pieces), add_special_tokens=False)
    expected = decode(tokenizer, prompt + ids).removeprefix("a")
    assert "".join(stream(tokenizer, prompt, ids)) == expected
    at_once = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    assert at_once.add_all(ids) + at_once.flush() == expected


@given(ids=st.lists(st.integers(100, 260), max_size=60))
def test_any_run_of_bytes_gives_the_one_shot_text(pre, ids):
    tokenizer = pre._pipeline.tokenizer
    assert "".join(stream(tokenizer, tokenizer.encode("Hi"), ids)) == decode(tokenizer, ids)
