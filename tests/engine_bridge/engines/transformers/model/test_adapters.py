"""A LoRA adapter for each request. The reference is the same adapter, run by peft."""

import peft
import pytest
import torch

from promptwire import AsyncBridge, InputError, UnsupportedError
from support.architectures import build, byte_tokenizer, generated, greedy, open_bridge, random_ids

PROMPT = random_ids(20)


def save_adapter(folder, seed=0, *, base=None, config=None, safe=True, **settings):
    """The reply that the saved adapter gives."""
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng():
        model = base or build("llama")
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, config or peft.LoraConfig(lora_alpha=32, **settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(folder, safe_serialization=safe)
    return generated(model.eval(), PROMPT, 8)


async def reply(bridge, folder=None):
    return await bridge.complete(PROMPT, greedy(8, lora_adapter=folder and str(folder)))


async def test_concurrent_requests_each_get_their_own_adapter_and_cache(bridge, llama, tmp_path):
    expected = [save_adapter(tmp_path / "a", 1), save_adapter(tmp_path / "b", 2, use_rslora=True)]
    expected.append(generated(llama, PROMPT, 8))
    params = [greedy(8, lora_adapter=str(tmp_path / name)) for name in "ab"] + [greedy(8)]
    assert len({tuple(ids) for ids in expected}) == 3
    for cached in (0, 19):
        results = await bridge.complete_batch([PROMPT] * 3, params)
        assert [(r.token_ids, r.cached_tokens) for r in results] == [(e, cached) for e in expected]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
)
async def test_an_adapter_leaves_the_base_model_as_it_was(tmp_path, settings):
    expected = save_adapter(tmp_path, base=build("llama", attention_bias=True), **settings)
    model, untouched = build("llama", attention_bias=True), build("llama", attention_bias=True)
    async with open_bridge(model) as bridge:
        assert (await reply(bridge, tmp_path)).token_ids == expected
    assert repr(model) == repr(untouched)
    assert not hasattr(model, "peft_config")
    for weight, original in zip(model.parameters(), untouched.parameters(), strict=True):
        assert weight.requires_grad
        assert torch.equal(weight, original)


async def test_an_adapter_works_on_an_encoder_decoder_model(tmp_path):
    expected, model = save_adapter(tmp_path, base=build("bart")), build("bart")
    async with open_bridge(model) as bridge:
        assert (await reply(bridge, tmp_path)).token_ids == expected != generated(model, PROMPT, 8)


async def test_an_adapter_that_is_saved_again_is_loaded_again(bridge, tmp_path):
    for seed in (1, 2):
        expected = save_adapter(tmp_path, seed)
        assert (await reply(bridge, tmp_path)).token_ids == expected


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda folder: None, "is not a folder or hub repository"),
        (lambda folder: save_adapter(folder, safe=False), "adapter_model.safetensors"),
        (lambda folder: save_adapter(folder, base=build("llama", hidden_size=16)), "does not load"),
        (lambda folder: save_adapter(folder, base=build("llama", num_hidden_layers=3)), "not fit"),
        (
            lambda folder: save_adapter(
                folder, base=build("llama", num_hidden_layers=1), target_modules=["q_proj"]
            ),
            "not fit",
        ),
        (lambda folder: save_adapter(folder, base=build("gpt2")), "does not load"),
        (
            lambda folder: (
                save_adapter(folder)
                and (folder / "adapter_model.safetensors").write_bytes(b"rubbish")
            ),
            "does not load",
        ),
    ],
    ids=["missing", "pickled", "narrower", "deeper", "shallower", "other family", "damaged"],
)
async def test_a_wrong_adapter_is_an_input_error(bridge, llama, tmp_path, save, message):
    save(tmp_path / "adapter")
    with pytest.raises(InputError, match=message):
        await reply(bridge, tmp_path / "adapter")
    assert (await reply(bridge)).token_ids == generated(llama, PROMPT, 8)


async def test_another_kind_of_adapter_is_refused(bridge, tmp_path):
    save_adapter(tmp_path, config=peft.IA3Config())
    with pytest.raises(UnsupportedError, match="not a plain LoRA adapter"):
        await reply(bridge, tmp_path)


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.embed_tokens"])
async def test_an_adapter_works_on_offloaded_layers(llama, tmp_path, offloaded):
    expected = save_adapter(tmp_path / "plain")
    save_adapter(tmp_path / "dora", use_dora=True)
    llama.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    parts = ("embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb")
    places = {f"model.{part}": "cpu" for part in parts} | {"lm_head": "cpu", offloaded: "disk"}
    options = {"device": "auto", "engine_options": {"device_map": places}}
    async with AsyncBridge(tmp_path, engine="transformers", **options) as bridge:
        assert (await reply(bridge, tmp_path / "plain")).token_ids == expected
        assert (await reply(bridge)).token_ids == generated(llama, PROMPT, 8)
        with pytest.raises(UnsupportedError, match="offloads nothing"):
            await reply(bridge, tmp_path / "dora")
        with pytest.raises(UnsupportedError, match="offloaded"):
            await bridge.update_weights(llama)
