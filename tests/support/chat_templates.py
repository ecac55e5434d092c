"""The real chat templates in the trl wheel, and small models that use them."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, TokenizersBackend

from promptwire import InputPreprocessor

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city."}},
            "required": ["city"],
        },
    },
}

_MARKER = re.compile(r"<\|\"\|>|</?[\w|｜▁]+>|\[/?[A-Z_]{3,}\]|\[gMASK\]")
# These are put together from a role's name, so the source does not spell them.
_BUILT_MARKERS = ("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>")


def trl_templates():
    """Each template that is not a training variant, by name. trl itself is never imported."""
    spec = importlib.util.find_spec("trl")
    if spec is None:
        raise RuntimeError("the chat tests need trl's templates: run scripts/test")
    folder = Path(spec.submodule_search_locations[0]) / "chat_templates"
    return {
        path.stem: path.read_text(encoding="utf-8")
        for path in sorted(folder.glob("*.jinja"))
        if not path.stem.endswith("_training")
    }


def markers_of(template):
    return sorted({*_MARKER.findall(template), *_BUILT_MARKERS, "<s>", "</s>"})


def byte_tokenizer(template, *, special=True):
    """A tokenizer of single bytes, with the template's markers as added tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    markers = [marker for marker in markers_of(template) if marker not in ("<s>", "</s>")]
    tokenizer.add_tokens(markers, special_tokens=special)
    return tokenizer


def preprocessor_for(tokenizer, folder, config_class=LlamaConfig, **options):
    """A preprocessor for a model that has this tokenizer, and no weights."""
    config_class(
        vocab_size=len(tokenizer),
        max_position_embeddings=32768,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        architectures=[config_class.__name__.replace("Config", "ForCausalLM")],
    ).save_pretrained(folder)
    return InputPreprocessor.from_pretrained(str(folder), tokenizer=tokenizer, **options)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}
