"""Tiny random models that take media, each with its family's real processor.

All of them have SmolLM2's tokenizer with the family's markers added, and a ChatML template.
"""

import json
from pathlib import Path

from support.models import SMOLLM

LLAVA_IMAGE = "<image>"
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
GEMMA_IMAGE = "<start_of_image>"
QWEN_AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"

_LAYERS = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def save_tiny_llava(folder):
    """LLaVA: every image is 16 tokens."""
    import transformers as hf

    tokenizer = _tokenizer(LLAVA_IMAGE)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    hf.LlavaProcessor(images, tokenizer, **_llava_processing()).save_pretrained(folder)
    config = hf.LlavaConfig(**_llava_config(tokenizer), image_seq_length=16)
    return _save_model(hf.LlavaForConditionalGeneration, config, folder)


def save_tiny_llava_next(folder):
    """LLaVA-NeXT: the tiles vary in number, and a batch of images is padded."""
    import transformers as hf

    tokenizer = _tokenizer(LLAVA_IMAGE)
    grids = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
    images = hf.LlavaNextImageProcessorPil(
        size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=grids
    )
    hf.LlavaNextProcessor(images, tokenizer, **_llava_processing()).save_pretrained(folder)
    config = hf.LlavaNextConfig(**_llava_config(tokenizer), image_grid_pinpoints=grids)
    return _save_model(hf.LlavaNextForConditionalGeneration, config, folder)


def save_tiny_qwen2_vl(folder):
    """Qwen2-VL: an image's tokens follow its size, and positions have three axes."""
    import transformers as hf

    names = ("vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = _tokenizer(*(f"<|{name}|>" for name in names))
    tokenizer.chat_template = _template(image=QWEN_IMAGE, video=QWEN_VIDEO)
    tokenizer.save_pretrained(folder)
    # Written as the real checkpoints have it, since the processor's class needs torchvision.
    processing = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 56 * 56, "longest_edge": 224 * 224},
    }
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processing))
    start, end, image, video = tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    config = hf.Qwen2VLConfig(
        text_config=_text_config(tokenizer) | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 64,
            "hidden_size": 64,
            "num_heads": 2,
            "initializer_range": 0.3,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    return _save_model(hf.Qwen2VLForConditionalGeneration, config, folder)


def save_tiny_gemma3(folder):
    """Gemma 3: an image's tokens have blank lines around them, and attend to each other."""
    import transformers as hf

    markers = {
        "boi_token": GEMMA_IMAGE,
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM, extra_special_tokens=markers)
    images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    template = _template(image=GEMMA_IMAGE)
    hf.Gemma3Processor(images, tokenizer, template, image_seq_length=4).save_pretrained(folder)
    untied = {"tie_word_embeddings": False}
    config = hf.Gemma3Config(
        # With tied weights, a random Gemma only repeats the last token.
        text_config=_text_config(tokenizer) | untied | {"head_dim": 32, "sliding_window": 512},
        **untied,
        vision_config=_LAYERS | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return _save_model(hf.Gemma3ForConditionalGeneration, config, folder)


def save_tiny_qwen2_audio(folder):
    """Qwen2-Audio: a decoder-only model, where a clip's tokens follow its length."""
    import transformers as hf

    tokenizer = _tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    template = _template(audio=QWEN_AUDIO)
    hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(), tokenizer, template).save_pretrained(
        folder
    )
    config = hf.Qwen2AudioConfig(
        text_config=_text_config(tokenizer) | {"model_type": "qwen2"},
        audio_config={
            "model_type": "qwen2_audio_encoder",
            "num_mel_bins": 80,
            "d_model": 16,
            "encoder_layers": 1,
            "encoder_attention_heads": 1,
            "encoder_ffn_dim": 16,
        },
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return _save_model(hf.Qwen2AudioForConditionalGeneration, config, folder)


def _tokenizer(*markers):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    return tokenizer


def _template(**spellings):
    parts = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in spellings.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        + parts
        + "{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
    )


def _text_config(tokenizer):
    return _LAYERS | {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        # Wide weights make the reply depend on the whole context.
        "initializer_range": 0.3,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _llava_processing():
    return {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        "chat_template": _template(image=LLAVA_IMAGE),
    }


def _llava_config(tokenizer):
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    return {
        "text_config": _text_config(tokenizer) | {"model_type": "llama"},
        "vision_config": _LAYERS | vision,
        "image_token_index": tokenizer.convert_tokens_to_ids(LLAVA_IMAGE),
    }


def _save_model(model_class, config, folder):
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class(config)
        for name, weight in model.named_parameters():
            # Gemma's projector starts at zero, which would hide the image.
            if "projector" in name and weight.ndim == 2:
                torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return str(folder)
