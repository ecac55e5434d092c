"""The rows that are read from a checkpoint equal the loaded model's."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from promptwire import InputPreprocessor, UnsupportedError
from promptwire.engine_bridge._engines.shared.checkpoint.embedding_table import EmbeddingTable
from support.architectures import byte_tokenizer
from support.tiny_media import save_tiny_gemma3, save_tiny_llava

IDS = [7, 0, 258, 7, 40]
SIZES = {
    "vocab_size": 259,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 200,
}


def save(folder, model_type="llama", max_shard_size="1GB", **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return model


def read(folder, dtype=torch.float32):
    return EmbeddingTable(InputPreprocessor.from_pretrained(folder).model, dtype, {}).rows(IDS)


def looked_up(model):
    return model.get_input_embeddings()(torch.tensor(IDS)).detach()


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(dict(change(key, value.clone()) for key, value in load_file(file).items()), file)


@pytest.mark.parametrize("model_type", ["llama", "gemma", "gemma2", "gemma3_text", "gpt2"])
def test_rows_equal_the_models_own_even_where_it_scales_them(tmp_path, model_type):
    model = save(tmp_path, model_type)
    assert torch.equal(read(tmp_path), looked_up(model))


def test_a_scale_is_rounded_as_the_model_rounds_it_in_its_dtype(tmp_path):
    save(tmp_path, "gemma2")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(read(tmp_path, torch.bfloat16), looked_up(model))


@pytest.mark.parametrize("save_model", [save_tiny_llava, save_tiny_gemma3])
def test_the_table_of_a_vision_model_is_found(tmp_path, save_model):
    save_model(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert torch.equal(read(tmp_path), looked_up(model))


def test_only_the_shard_with_the_table_is_read(tmp_path):
    model = save(tmp_path, max_shard_size="10KB", tie_word_embeddings=False)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(shards.values()) - {shards["model.embed_tokens.weight"]}
    assert others
    for name in others:
        (tmp_path / name).unlink()
    assert torch.equal(read(tmp_path), looked_up(model))


def test_a_checkpoint_may_lack_the_base_models_prefix(tmp_path):
    model = save(tmp_path, "gpt2")
    rewrite(tmp_path, lambda key, value: (key.removeprefix("transformer."), value))
    assert torch.equal(read(tmp_path), looked_up(model))


def test_a_checkpoint_may_keep_only_the_tied_head(tmp_path):
    model = save(tmp_path, tie_word_embeddings=True)
    rewrite(tmp_path, lambda key, value: (key.replace("model.embed_tokens", "lm_head"), value))
    assert torch.equal(read(tmp_path), looked_up(model))


def test_a_head_that_is_not_tied_never_stands_in_for_the_table(tmp_path):
    save(tmp_path, tie_word_embeddings=False)
    rewrite(tmp_path, lambda key, value: (key.replace("embed_tokens", "other"), value))
    with pytest.raises(UnsupportedError, match="has no model.embed_tokens.weight"):
        read(tmp_path)


def test_a_quantized_table_is_refused(tmp_path):
    save(tmp_path)
    rewrite(tmp_path, lambda key, value: (key, value.to(torch.int8)))
    with pytest.raises(UnsupportedError, match="quantized"):
        read(tmp_path)


def test_a_pickled_checkpoint_is_not_opened(tmp_path):
    model = save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="no safetensors checkpoint"):
        read(tmp_path)


def test_changing_the_rows_does_not_change_the_table(tmp_path):
    model = save(tmp_path)
    table = EmbeddingTable(InputPreprocessor.from_pretrained(tmp_path).model, torch.float32, {})
    table.rows(IDS).zero_()
    assert torch.equal(table.rows(IDS), looked_up(model))
