"""Tokenizers of each common design: real ones, and small ones that imitate gated models."""

import functools
import json
from pydoc_data.topics import topics

from hypothesis import strategies as st

from support.models import BART, BERT, SMOLLM, T5, WHISPER

_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_REAL = {"smollm": SMOLLM, "bart": BART, "whisper": WHISPER, "t5": T5, "bert": BERT}
FAMILIES = (*_REAL, "llama2", "llama2-legacy", "llama3", "prefix-space", "python")

PROSE = topics["specialnames"]


@functools.cache
def reference(family):
    """The family's transformers tokenizer."""
    from transformers import AutoTokenizer, ByT5Tokenizer

    if family in _REAL:
        return AutoTokenizer.from_pretrained(_REAL[family])
    return ByT5Tokenizer() if family == "python" else _trained(family)


def _trained(family):
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
    from tokenizers import pre_tokenizers as split
    from transformers import PreTrainedTokenizerFast

    is_sentencepiece = family.startswith("llama2")
    special = ["<unk>", "<s>", "</s>"]
    if is_sentencepiece:
        model = models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)
        words, alphabet = split.Metaspace(), ["\n"]
    else:
        model, alphabet = models.BPE(ignore_merges=family == "llama3"), split.ByteLevel.alphabet()
        words = split.ByteLevel(add_prefix_space=True)
        if family == "llama3":
            pieces = split.Split(Regex(_LLAMA_3_WORDS), "isolated")
            words = split.Sequence([pieces, split.ByteLevel(False, use_regex=False)])
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = words, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([PROSE, "aaaaaaaa 111 1234 ====== " * 50], trainer)

    if is_sentencepiece:
        spec = json.loads(backend.to_str())
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        backend = Tokenizer.from_str(json.dumps(spec))
        backend.pre_tokenizer = split.Metaspace(prepend_scheme="first", split=False)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        if family == "llama2-legacy":
            backend.pre_tokenizer = None
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


_FRAGMENTS = (
    *(" ", "  ", "\t", "\n", "\n\n", "\r\n", " \n", "\xa0", "\u3000", "\u200b", "\x04", "\x00"),
    *("the", " object", "Class", "'s", "'S", "'ll", "a", "1", "23", "4567", ".", "!?", "_", "=="),
    *("é", "e\u0301", "ﬁ", "日本語", "。", "👩‍👧", "▁", "Ġ", "##"),
    *("<s>", "</s>", "<mask>", "[SEP]", "<|im_start|>", "<|endoftext|>", "<extra_id_0>", "<|im"),
)


def awkward_texts(max_size=30):
    """Texts made of fragments that tokenizers tend to split differently."""
    parts = st.sampled_from(_FRAGMENTS) | st.text(max_size=4)
    return st.lists(parts, max_size=max_size).map("".join)


def long_texts():
    """Texts of a few thousand characters: prose, awkward parts, and long runs of one part."""
    prose = st.integers(0, 20_000).map(lambda start: PROSE[start : start + 400])
    runs = st.builds(lambda part, n: part * n, st.sampled_from(_FRAGMENTS), st.integers(1, 300))
    return st.lists(prose | runs | awkward_texts(8), min_size=3, max_size=8).map("".join)
