"""A model that the caller loaded is used in place and left as it was."""

import peft
import pytest
import torch

from promptwire import AsyncBridge, UnsupportedError
from support.architectures import build, byte_tokenizer, generated, greedy, open_bridge, random_ids

PROMPT = random_ids(20)


async def reply(bridge, **fields):
    return (await bridge.complete(PROMPT, greedy(8, **fields))).token_ids


async def test_a_model_in_training_runs_without_dropout_and_stays_in_training():
    model = build("gpt2", resid_pdrop=0.5, use_cache=False)
    expected = generated(model, PROMPT, 8)
    model.train().gradient_checkpointing_enable()
    model.transformer.h[0].eval()

    def state():
        return (
            [module.training for module in model.modules()],
            [weight.requires_grad for weight in model.parameters()],
            model.config.to_dict(),
            model.generation_config.to_dict(),
        )

    before = state()
    async with open_bridge(model) as bridge:
        assert await reply(bridge) == expected
        await reply(bridge, extra_args={"num_beams": 2})
        assert state() == before
        rows = await bridge.embed(PROMPT)
        assert not rows.requires_grad
        scale = torch.ones(1, requires_grad=True)
        model(inputs_embeds=(rows * scale)[None]).logits.sum().backward()
    assert scale.grad is not None
    assert state() == before


def _optimizer_step(model):
    model(torch.tensor([PROMPT])).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def _write_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(-1)


def _steering_hook(model):
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, args, output: -output)


@pytest.mark.parametrize("change", [_optimizer_step, _write_through_data, _steering_hook])
async def test_no_state_is_reused_once_the_model_has_changed(change):
    model = build("llama")
    async with open_bridge(model) as bridge:
        before = await reply(bridge)
        change(model)
        assert await reply(bridge) == generated(model, PROMPT, 8) != before


async def test_a_peft_model_runs_with_whichever_adapter_is_on():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), config).eval()
    async with open_bridge(model) as bridge:
        adapted = await reply(bridge)
        assert adapted == generated(model, PROMPT, 8)
        with model.disable_adapter():
            assert await reply(bridge) == generated(build("llama"), PROMPT, 8) != adapted
    assert model.active_adapters == ["default"]


async def test_a_prompt_tuned_model_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UnsupportedError, match="prompt_embeds"):
        await reply(open_bridge(peft.get_peft_model(build("llama"), config)))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"dtype": "float16"}, "dtype"),
        ({"engine_options": {"attn_implementation": "eager"}}, "attn_implementation"),
    ],
)
async def test_an_option_that_would_change_the_model_is_refused(llama, options, name):
    with pytest.raises(UnsupportedError, match=f"{name} would change the loaded model"):
        await AsyncBridge(llama, tokenizer=byte_tokenizer(), **options).start()
