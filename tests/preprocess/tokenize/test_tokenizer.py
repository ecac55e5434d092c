"""Every tokenizing path gives the transformers tokenizer's ids, for each family of tokenizer."""

import copy
import sys
from array import array
from functools import cache, partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from promptwire.preprocess._tokenize import encoders as _encoders
from promptwire.preprocess._tokenize.long_text import encode_in_pieces, encode_in_windows
from promptwire.preprocess._tokenize.tokenizer import LONG_TEXT_CHARS, TextTokenizer
from support.tokenizer_families import FAMILIES, PROSE, awkward_texts, long_texts, reference

fewer = settings(max_examples=settings.default.max_examples // 3)


@pytest.fixture(scope="module")
def tokenizer_of():
    return cache(lambda family: TextTokenizer(reference(family)))


@pytest.fixture(scope="module", params=FAMILIES)
def tokenizer(request, tokenizer_of):
    """Our tokenizer for each family in turn. Its `reference` is transformers'."""
    return tokenizer_of(request.param)


def plain(tokenizer, text):
    return tokenizer.reference.encode(text, add_special_tokens=False, verbose=False)


@given(texts=st.lists(awkward_texts(), max_size=4))
def test_ids_equal_the_reference(tokenizer, texts):
    texts = ["x" + text + "x" for text in texts]
    expected = [tokenizer.reference.encode(text) for text in texts]
    assert [tokenizer.encode(text) for text in texts] == expected
    assert tokenizer.encode_batch(texts) == expected


@given(text=awkward_texts())
def test_ids_without_special_tokens_equal_the_reference(tokenizer, text):
    assert tokenizer.encode(text, add_special_tokens=False) == plain(tokenizer, text)


@fewer
@given(text=long_texts(), size=st.integers(20, 400))
def test_a_text_in_pieces_has_the_ids_of_the_whole(tokenizer, text, size):
    expected = plain(tokenizer, text)
    for ids in ([], array("I")):
        encode_in_pieces(text, ids, tokenizer._encoder, tokenizer._cuts, lambda _: None, size)
        assert list(ids) == expected


@pytest.mark.parametrize("family", ["smollm", "llama2"])
@pytest.mark.parametrize("continuation", [False, True])
def test_a_long_text_has_the_same_ids_whether_or_not_it_may_fit(tokenizer_of, family, continuation):
    tokenizer, text = tokenizer_of(family), " " + (PROSE * 9)[:140_000]
    packed, listed = (
        tokenizer.encode_compact(text, continuation=continuation, room=room) for room in (9, 10**6)
    )
    assert (type(packed), type(listed)) == (array, list)
    assert list(packed) == listed
    if not continuation:
        assert listed == tokenizer.reference.encode(text, verbose=False)


@pytest.mark.parametrize("family", ["smollm", "whisper", "llama2", "llama2-legacy", "llama3"])
@fewer
@given(text=long_texts(), size=st.integers(500, 1200))
def test_a_text_in_windows_has_the_ids_of_the_whole(tokenizer_of, family, text, size):
    tokenizer = tokenizer_of(family)
    text *= 2
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    first, later = tokenizer._encoder.encode, tokenizer.encode_continuation
    ids = encode_in_windows(text, first, later, decode, size)
    assert ids is None or ids.tolist() == plain(tokenizer, text)


@pytest.mark.parametrize("family", ["smollm", "llama2", "llama3"])
@pytest.mark.parametrize("part", ["a", " ", "1", "日本語"])
def test_a_huge_text_with_no_words_is_never_tokenized_whole(
    tokenizer_of, monkeypatch, family, part
):
    tokenizer = tokenizer_of(family)
    text = part * (LONG_TEXT_CHARS // len(part) + 7)
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer._encoder, "encode_joined", None)
        ids = tokenizer.encode_compact(text, add_special_tokens=False)
    assert (
        ids.tolist() == tokenizer.encode(text, add_special_tokens=False) == plain(tokenizer, text)
    )


@fewer
@given(prefix=long_texts(), tails=st.lists(awkward_texts(5), min_size=4, max_size=5))
def test_texts_that_share_a_prefix_have_their_own_ids(tokenizer, prefix, tails):
    texts = ["other", *(PROSE[:1024] + prefix + tail for tail in tails)]
    expected = [plain(tokenizer, text) for text in texts]
    assert tokenizer.encode_batch(texts, add_special_tokens=False) == expected


# Characters that some tokenizer drops, or collapses into one.
DROPPED = st.sampled_from(["\u200b", "\u0301", "\xad", "\ufeff", "\ufffd", "\x04", "\x1c", " "])


@fewer
@given(dropped=DROPPED, count=st.integers(200, 600), word=st.sampled_from(["play", "un", "12"]))
@example(dropped="\u200b", count=280, word="play")
@example(dropped="\x1c", count=280, word="play")
def test_no_cut_parts_a_word_that_dropped_characters_interrupt(tokenizer, dropped, count, word):
    opening = f"{PROSE[:1000]} {'.' * 80}{word}{dropped * count}"
    texts = [opening + tail for tail in ("ing", "s now", " on", "3")]
    expected = [plain(tokenizer, text) for text in texts]
    assert tokenizer.encode_batch(texts, add_special_tokens=False) == expected
    size = opening.rindex(word)
    pieces = encode_in_pieces(
        texts[0], [], tokenizer._encoder, tokenizer._cuts, lambda _: None, size
    )
    assert pieces == expected[0]


def test_a_shared_prefix_is_tokenized_once(tokenizer_of, monkeypatch):
    tokenizer, seen = tokenizer_of("smollm"), []
    encode_batch = tokenizer._encoder.encode_batch
    monkeypatch.setattr(
        tokenizer._encoder, "encode_batch", lambda texts: seen.extend(texts) or encode_batch(texts)
    )
    tokenizer.encode_batch([f"{PROSE[:9000]} question {i}" for i in range(10)])
    assert 0 < sum(map(len, seen)) < 9000


@pytest.mark.parametrize("family", ["smollm", "llama2", "llama2-legacy", "llama3", "prefix-space"])
@given(text=st.text(" \n\tab1.'é日=§0", min_size=1, max_size=12))
def test_a_continuation_adds_its_text_and_no_more(tokenizer_of, family, text):
    tokenizer = tokenizer_of(family)
    first = tokenizer.reference.encode("The object")
    decode = partial(tokenizer.reference.decode, clean_up_tokenization_spaces=False)
    assert decode(first + tokenizer.encode_continuation(text)) == decode(first) + text


@pytest.mark.parametrize("family", ["llama2", "llama2-legacy", "prefix-space", "t5"])
def test_a_continuation_that_starts_a_word_has_the_ids_of_the_joined_text(tokenizer_of, family):
    tokenizer = tokenizer_of(family)
    joined = plain(tokenizer, "The") + tokenizer.encode_continuation(" object is")
    assert joined == plain(tokenizer, "The object is")


@given(data=st.data(), skip=st.booleans())
def test_decoding_equals_the_reference_and_skips_ids_with_no_token(tokenizer, data, skip):
    ids = data.draw(st.lists(st.integers(0, 380), max_size=8))
    expected = tokenizer.reference.decode(
        ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False
    )
    assert tokenizer.decode([-1, *ids, 2**40], skip_special_tokens=skip) == expected


@pytest.mark.parametrize(
    ("family", "encoder"),
    [
        ("smollm", "FastokensEncoder"),
        ("bart", "FastokensEncoder"),
        ("t5", "TokenizersEncoder"),
        ("python", "TransformersEncoder"),
    ],
)
def test_the_quickest_encoder_that_loads_is_used(tokenizer_of, family, encoder):
    if encoder == "FastokensEncoder":
        pytest.importorskip("fastokens")
    assert type(tokenizer_of(family)._encoder).__name__ == encoder


def test_fastokens_is_not_used_if_its_ids_differ(monkeypatch):
    pytest.importorskip("fastokens")
    other = _encoders._load_fastokens(reference("prefix-space").backend_tokenizer)
    monkeypatch.setattr(_encoders, "_load_fastokens", lambda backend: other)
    assert TextTokenizer(reference("llama3")).encode("a  b") == reference("llama3").encode("a  b")


def test_fastokens_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert TextTokenizer(reference("llama3")).encode("a  b") == reference("llama3").encode("a  b")


def test_a_text_that_fastokens_refuses_is_tokenized_by_tokenizers(tokenizer_of):
    # SmolLM2 has no token for this byte: fastokens raises, and tokenizers leaves it out.
    tokenizer, texts = tokenizer_of("smollm"), ["fine", "a\x04b", "a\x04b " + (PROSE * 9)[:140_000]]
    assert tokenizer.encode_batch(texts[:2]) == [plain(tokenizer, text) for text in texts[:2]]
    assert len(texts[2]) > LONG_TEXT_CHARS
    packed = tokenizer.encode_compact(texts[2])
    assert tokenizer.encode(texts[2]) == packed.tolist() == plain(tokenizer, texts[2])


def test_a_tokenizer_with_steps_of_its_own_in_python_is_followed():
    base = reference("llama3")

    class Shouting(type(base)):
        def _encode_plus(self, text, *args, **kwargs):
            return super()._encode_plus(text.upper(), *args, **kwargs)

    shouting = Shouting(tokenizer_object=base.backend_tokenizer, bos_token="<s>")
    ids = TextTokenizer(shouting).encode("quiet", add_special_tokens=False)
    assert ids == base.encode("QUIET", add_special_tokens=False)


def test_the_callers_tokenizer_and_ours_do_not_change_each_other():
    theirs = copy.deepcopy(reference("llama2"))
    theirs.backend_tokenizer.enable_truncation(3)
    ours = TextTokenizer(theirs)
    assert theirs.backend_tokenizer.truncation["max_length"] == 3
    theirs("one two three four", truncation=True, max_length=2)
    assert ours.encode("one two three four") == reference("llama2").encode("one two three four")


def test_the_fingerprint_follows_the_vocabulary(tokenizer_of):
    assert TextTokenizer(reference("llama3")).fingerprint == tokenizer_of("llama3").fingerprint
    assert tokenizer_of("llama3").fingerprint != tokenizer_of("llama2").fingerprint
