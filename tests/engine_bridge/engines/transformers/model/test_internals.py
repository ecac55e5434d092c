"""Each private name of transformers and torch that the engine uses exists and does its job."""

import inspect

import pytest
import torch
import transformers as hf

from promptwire.engine_bridge._engines.transformers.model import BorrowedModel, Network, internals
from support.architectures import DECODERS, build, logprobs_of, random_ids


def test_an_auto_class_says_which_configs_it_supports():
    assert internals.supports_config(hf.AutoModelForCausalLM, hf.LlamaConfig())
    assert not internals.supports_config(hf.AutoModelForCausalLM, hf.T5Config())


def test_the_attention_implementation_is_the_one_that_was_set():
    model = build("llama")
    model.set_attn_implementation("eager")
    assert internals.attention_implementation(model) == "eager"


def test_a_compiled_model_is_unwrapped(llama):
    assert internals.uncompiled(torch.compile(llama, backend="eager")) is llama
    assert internals.uncompiled(llama) is llama


def test_hooks_and_writes_are_seen():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    assert list(internals.forward_hooks(layer).values()) == [print, repr]
    before = internals.write_count(layer.weight)
    layer.weight.add_(1)
    assert internals.write_count(layer.weight) > before


def test_it_warns_if_changes_to_a_model_cannot_be_detected():
    model = build("llama")
    del model._forward_hooks
    borrowed = BorrowedModel(model)
    with pytest.warns(UserWarning, match="_forward_hooks"):
        assert borrowed.version() != borrowed.version()


@pytest.mark.parametrize("model_type", DECODERS)
def test_only_models_without_recurrent_state_are_batched(model_type):
    assert Network(build(model_type)).supports_batching == (model_type not in ("mamba", "lfm2"))


def test_a_model_with_its_own_kind_of_cache_or_marked_as_stateful_is_recognised():
    assert not internals.uses_dynamic_cache(hf.RwkvForCausalLM)
    model = build("llama")
    assert internals.uses_dynamic_cache(model)
    model._is_stateful = True
    assert not internals.uses_dynamic_cache(model)


def test_custom_positions_are_recognised(llama):
    assert not internals.has_custom_positions(llama)
    assert internals.has_custom_positions(object.__new__(hf.Qwen2VLForConditionalGeneration))
    ids = torch.tensor([[5, 6, 7]])
    positions = internals.position_ids(llama, ids, {"attention_mask": torch.ones_like(ids)})
    assert positions.tolist() == [[0, 1, 2]]


@torch.inference_mode()
def test_the_generate_loop_gives_the_logits_of_one_forward_pass(llama):
    ids = random_ids(6)
    config = hf.GenerationConfig(max_new_tokens=2, use_cache=True)
    loop = internals.GenerateLoop(llama, config, {"input_ids": torch.tensor([ids[:-1]])})
    logits = torch.cat([loop.prefill(5), loop.advance(ids[-1:], [0])], dim=1)
    torch.testing.assert_close(
        logits[0].log_softmax(-1), logprobs_of(llama, ids), atol=1e-3, rtol=0
    )


def test_beam_search_still_lets_a_model_reorder_its_own_cache():
    assert "._reorder_cache(" in inspect.getsource(hf.GenerationMixin)
