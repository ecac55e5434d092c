"""Write SmolLM2 as a float32 GGUF file. conda-forge's llama.cpp comes without a converter.

Run by scripts/build-llama-cpp, which supplies the `gguf` package.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from support.models import SMOLLM


def read_json(name):
    return json.loads(Path(hf_hub_download(SMOLLM, name)).read_text(encoding="utf-8"))


def interleave_rotary_pairs(weight, heads):
    """transformers pairs row i of a head with row i + half; llama.cpp pairs neighbours."""
    halves = weight.unflatten(0, (heads, 2, -1))
    return halves.transpose(1, 2).flatten(0, 2)


def convert(path):
    import gguf
    from safetensors.torch import load_file

    config = read_json("config.json")
    heads = config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(SMOLLM)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)

    tokenizer = read_json("tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[token in special] for token in range(len(vocabulary))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(SMOLLM, "model.safetensors")).items():
        if name.endswith("q_proj.weight"):
            weight = interleave_rotary_pairs(weight, heads)
        elif name.endswith("k_proj.weight"):
            weight = interleave_rotary_pairs(weight, config["num_key_value_heads"])
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.float().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[1])
