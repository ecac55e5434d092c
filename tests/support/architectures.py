"""Tiny random models of many architectures, and the replies that `generate` gives for them."""

import functools
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PAD, BOS, EOS = 0, 1, 2
VOCAB = 264  # three special ids, 256 bytes, and five rows that the tokenizer does not know

_COMMON = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Wide weights make the reply depend on the whole context.
    "initializer_range": 0.4,
}
_SLIDING = {
    "head_dim": 8,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": False,
}
_BART = {"d_model": 32, "init_std": 0.4, "decoder_start_token_id": EOS} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
DECODERS = {
    "llama": _DECODER,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.4},
    "gemma3_text": _DECODER | _SLIDING,
    "qwen3": _DECODER | {"head_dim": 8},
    # ALiBi, and no position ids.
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.4},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
}
ENCODER_DECODERS = {
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "initializer_factor": 3.0,
        "decoder_start_token_id": PAD,
    },
    "bart": _BART | {"forced_eos_token_id": None},
}


@functools.cache
def byte_tokenizer():
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def build(model_type, **changes):
    settings = _COMMON | (DECODERS | ENCODER_DECODERS)[model_type] | changes
    config = hf.AutoConfig.for_model(model_type, **settings)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto.from_config(config).eval()


def open_bridge(model, **engine_options):
    from promptwire import AsyncBridge

    return AsyncBridge(
        model, engine="transformers", tokenizer=byte_tokenizer(), engine_options=engine_options
    )


def random_ids(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB), k=length)


def generated_all(model, ids, max_tokens, *, seed=None, stop_ids=(EOS,), **options):
    """Each sequence that `generate` returns for one prompt, up to and with its stop id."""
    prompt = torch.tensor([ids])
    sampling = {} if seed is None else {"do_sample": True, "top_k": 0}
    with torch.random.fork_rng():
        torch.manual_seed(seed or 0)
        rows = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_tokens,
            eos_token_id=list(stop_ids) or None,
            **sampling | options,
        )
    start = len(ids)
    if model.config.is_encoder_decoder:
        start = len(options.get("decoder_input_ids", [[0]])[0])
    replies = rows[:, start:].tolist()
    ends = [next((i + 1 for i, t in enumerate(r) if t in stop_ids), len(r)) for r in replies]
    return [reply[:end] for reply, end in zip(replies, ends, strict=True)]


def generated(model, ids, max_tokens, **options):
    return generated_all(model, ids, max_tokens, **options)[0]


def logprobs_of(model, ids):
    """`(length, vocabulary)`: the distribution after each id, from one forward pass."""
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def greedy(max_tokens, **fields):
    from promptwire import SamplingParams

    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


class Calls:
    """The `(rows, columns)` of each call of a decoder-only model."""

    def __init__(self, model):
        self.shapes = []
        model.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, module, args, kwargs):
        given = args[0] if args else kwargs.get("input_ids")
        self.shapes.append(tuple((kwargs["inputs_embeds"] if given is None else given).shape[:2]))

    @property
    def tokens(self):
        return sum(rows * columns for rows, columns in self.shapes)
