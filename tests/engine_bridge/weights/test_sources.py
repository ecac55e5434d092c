"""Each source of weights gives the model's own names and values."""

import copy
import weakref
from contextlib import ExitStack

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from promptwire import InputError, UnsupportedError
from promptwire.engine_bridge._weights import open_weights


@pytest.fixture
def model(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


def read(source):
    with ExitStack() as stack:
        weights = open_weights(source, stack)
        tensors = dict(weights.items())
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == weights.shapes
    return tensors


class Wrapper(torch.nn.Module):
    """Names its inner module as DDP does, which needs a process group."""

    def __init__(self, module):
        super().__init__()
        self.module = module


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: Wrapper(torch.compile(model, backend="eager")),
        lambda model: Wrapper(model).named_parameters(),
        lambda model: model.state_dict(),
        lambda model: ((name, tensor.clone()) for name, tensor in model.state_dict().items()),
    ],
    ids=["module", "wrapped", "parameters", "dict", "generator"],
)
def test_a_source_gives_the_models_state(model, wrap):
    torch.testing.assert_close(read(wrap(model)), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("shard", ["50GB", "1MB"])
def test_a_folder_gives_the_models_state_and_so_does_a_saved_copy(model, tmp_path, shard):
    model.save_pretrained(tmp_path / "a", max_shard_size=shard)
    (tmp_path / "b").mkdir()
    open_weights(tmp_path / "a", ExitStack()).save(tmp_path / "b")
    for name in "ab":
        torch.testing.assert_close(read(tmp_path / name), dict(model.state_dict()), rtol=0, atol=0)


def test_a_peft_model_gives_what_merging_gives_and_stays_as_it_is(model):
    config = LoraConfig(
        target_modules=["q_proj", "embed_tokens"],
        modules_to_save=["lm_head"],
        init_lora_weights=False,
    )
    adapted = get_peft_model(model, config)
    with torch.no_grad():
        adapted.base_model.model.lm_head.modules_to_save["default"].weight += 1
    before = copy.deepcopy(adapted)
    tensors = read(Wrapper(adapted))
    torch.testing.assert_close(adapted.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(tensors, dict(before.merge_and_unload().state_dict()))


def test_an_adapter_that_is_not_plain_lora_is_refused(model):
    with pytest.raises(UnsupportedError, match="q_proj has an adapter other than plain LoRA"):
        read(get_peft_model(model, LoraConfig(target_modules=["q_proj"], use_dora=True)))


def test_a_generators_tensors_are_not_held_in_memory():
    made = []

    def pairs():
        for i in range(5):
            assert sum(tensor() is not None for tensor in made) <= 1
            made.append(weakref.ref(tensor := torch.full((3,), float(i))))
            yield f"w{i}", tensor
            del tensor

    assert [tensor[0] for tensor in read(pairs()).values()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "must be a module"),
        ([], "no tensor"),
        ([torch.ones(2)], r"weights\[0\] must be a \(name, tensor\) pair"),
        ({"a": [1.0]}, "a must be a tensor"),
        ([("a", torch.ones(1))] * 2, "a twice"),
        ({"a": torch.ones(1, device="meta")}, "a is offloaded"),
        ("no-such-folder", "is no folder"),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_a_pickled_or_damaged_checkpoint_is_refused(tmp_path):
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled checkpoints are never read"):
        read(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="model.safetensors cannot be read"):
        read(tmp_path)
