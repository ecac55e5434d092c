"""Weights against a model. The references are `save_pretrained` and the model's `state_dict`."""

from contextlib import ExitStack

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from promptwire import InputError
from promptwire.engine_bridge._engines.shared.checkpoint import checkpoint_weights, match_weights
from promptwire.engine_bridge._weights import open_weights
from support.architectures import DECODERS, build


def mixtral():
    """Its checkpoint has a tensor for each expert, and its module one for all."""
    return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=64, **DECODERS["llama"]))


def llava():
    """Its checkpoint nests the modules in another order."""
    vision = hf.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    text = hf.LlamaConfig(vocab_size=64, **DECODERS["llama"])
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text))


MODELS = {"tied": lambda: build("gpt2"), "t5": lambda: build("t5"), "moe": mixtral, "llava": llava}


def opened(source):
    return open_weights(source, ExitStack())


def skeleton(model):
    with torch.device("meta"):
        return type(model)(model.config)


@pytest.mark.parametrize("kind", MODELS)
def test_either_kind_of_name_gives_the_tensors_of_the_module_and_the_checkpoint(kind, tmp_path):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    for source in (model, tmp_path, saved, model.state_dict()):
        for convert, expected in (
            (match_weights, dict(model.named_parameters())),
            (checkpoint_weights, saved),
        ):
            found = convert(opened(source), skeleton(model))
            assert found.shapes == {name: tensor.shape for name, tensor in expected.items()}
            assert all(torch.equal(tensor, expected[name]) for name, tensor in found.items())
    assert checkpoint_weights(opened(tmp_path), model).folder == tmp_path


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: {"model.nrom.weight": torch.ones(32)}, "did you mean 'model.norm.weight'"),
        (lambda: {"model.norm.weight": torch.ones(31)}, r"\(31,\), but the model's has \(32,\)"),
        (lambda: dict.fromkeys(["norm.weight", "model.norm.weight"], torch.ones(32)), "twice"),
        (lambda: build("llama", num_hidden_layers=1), r"lack model\.layers\.1\..*8 more"),
        (lambda: build("llama", num_hidden_layers=3), r"no tensor 'model\.layers\.2\."),
        (lambda: build("llama"), "one tied tensor"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(source, message):
    with pytest.raises(InputError, match=message):
        match_weights(opened(source()), skeleton(build("llama", tie_word_embeddings=True)))


def test_a_tied_tensor_may_come_under_either_name():
    model, table = build("llama", tie_word_embeddings=True), torch.rand(264, 32)
    ((name, tensor),) = checkpoint_weights(opened({"lm_head.weight": table}), model).items()
    assert name == "model.embed_tokens.weight"
    assert torch.equal(tensor, table)


def test_a_buffer_that_old_checkpoints_hold_is_left_out():
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    weights = opened(old | {"model.norm.weight": torch.ones(32)})
    assert list(match_weights(weights, build("llama")).shapes) == ["model.norm.weight"]


@pytest.mark.parametrize("part", ["w1", "w2"])
def test_a_part_of_a_fused_tensor_is_refused(part):
    name = f"model.layers.0.block_sparse_moe.experts.0.{part}.weight"
    with pytest.raises(InputError, match="give every part"):
        match_weights(opened({name: torch.ones(48, 32)}), mixtral())
