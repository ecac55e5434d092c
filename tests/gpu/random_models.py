"""Random models with a tokenizer that is trained here, so that nothing is downloaded."""

import functools
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PAD, START, END, IMAGE = "<|pad|>", "<|im_start|>", "<|im_end|>", "<image>"
SPECIALS = [PAD, START, END, IMAGE, "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>tools{{ '\\n' }}{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
# The conformance suite expects each of these words to be one token.
WORDS = " The capital of France is Paris very big Line a line And then"
TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
BILLION = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


@functools.cache
def tokenizer():
    choose = random.Random(0).choices
    syllables = [first + second for first in "bdfgklmnprst" for second in "aeiou"]
    text = " ".join("".join(choose(syllables, k=2)) for _ in range(8000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text, WORDS * 100], trainer)
    return hf.TokenizersBackend(
        tokenizer_object=backend, pad_token=PAD, eos_token=END, chat_template=TEMPLATE
    )


def llama_config(**sizes):
    # Wide weights make the reply depend on the whole context.
    defaults = {"max_position_embeddings": 1024, "initializer_range": 0.1, "bos_token_id": None}
    return hf.LlamaConfig(**_vocabulary() | TINY | defaults | sizes)


def build_llama(device, dtype, **sizes):
    """A model that is made on its device, which is much quicker for a large one."""
    torch.manual_seed(0)
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(llama_config(**sizes), dtype=dtype).eval()


def save_llama(folder):
    return _save(hf.LlamaForCausalLM, llama_config(), folder)


def save_t5(folder):
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(**_vocabulary(), **sizes, decoder_start_token_id=tokenizer().pad_token_id)
    return _save(hf.T5ForConditionalGeneration, config, folder)


def save_llava(folder):
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    layers = {name: size for name, size in TINY.items() if name != "num_key_value_heads"}
    config = hf.LlavaConfig(
        text_config=llama_config(),
        vision_config=hf.CLIPVisionConfig(**layers, image_size=32, patch_size=8),
        image_token_index=SPECIALS.index(IMAGE),
        image_seq_length=16,
    )
    return _save(hf.LlavaForConditionalGeneration, config, folder)


def _vocabulary():
    return {
        "vocab_size": len(tokenizer()),
        "pad_token_id": tokenizer().pad_token_id,
        "eos_token_id": tokenizer().eos_token_id,
    }


@torch.no_grad()
def _save(model_class, config, folder):
    torch.manual_seed(0)
    model = model_class(config)
    # Greedy replies then consist of words: no special token, and no part of a character.
    model.get_output_embeddings().weight[: len(SPECIALS) + 256] *= 0.25
    # The reference and the engine then hold the same weights in either dtype.
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
