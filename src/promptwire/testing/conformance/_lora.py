"""Tests of per-request LoRA adapters."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from promptwire.engine_bridge import Bridge
from promptwire.testing.conformance._reference import Reference, load_reference
from promptwire.testing.conformance._suite import PROMPT, Suite, greedy, refused_unless_declared

_TARGET, _RANK, _ALPHA = "v_proj", 4, 8


def save_lora_adapter(model: str, folder: str | os.PathLike[str]) -> str:
    """Save the suite's LoRA adapter in PEFT's format, for a server to load.

    Its weights are random, but the same every time.

    Args:
        model: The name or folder of the base model.
        folder: Where to save it. The folder is created if necessary.

    Returns:
        The folder's path.

    Raises:
        OSError: The model cannot be loaded, or the folder cannot be written.
    """
    weights = {
        f"base_model.model.{name}.lora_{side}.weight": matrix
        for name, matrices in _matrices(load_reference(model)).items()
        for side, matrix in zip("AB", matrices, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": _RANK,
        "lora_alpha": _ALPHA,
        "target_modules": [_TARGET],
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    save_file(weights, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(json.dumps(config))
    return str(path)


def _matrices(reference: Reference) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    random = torch.Generator().manual_seed(0)
    return {
        name: (
            torch.randn(_RANK, layer.in_features, generator=random) / 16,
            torch.randn(layer.out_features, _RANK, generator=random) / 16,
        )
        for name, layer in reference.model.named_modules()
        if name.endswith(_TARGET)
    }


@contextmanager
def adapted(reference: Reference) -> Iterator[None]:
    """Apply the suite's adapter to the reference model, using LoRA's formula."""
    with ExitStack() as hooks:
        for name, (down, up) in _matrices(reference).items():
            change = (up @ down).T * _ALPHA / _RANK
            hooks.enter_context(
                reference.model.get_submodule(name).register_forward_hook(
                    lambda _, inputs, output, change=change: output + inputs[0] @ change
                )
            )
        yield


class LoraTests(Suite):
    @pytest.fixture
    def lora_adapter(self, reference: Reference, tmp_path: Path) -> str:
        """The name under which the engine finds the suite's adapter. Override this for a server."""
        if not _matrices(reference):
            pytest.skip(f"the suite's adapter is for layers named {_TARGET}")
        return save_lora_adapter(reference.name, tmp_path / "adapter")

    def test_an_adapter_changes_its_own_request_alone(
        self, bridge: Bridge, reference: Reference, lora_adapter: str
    ) -> None:
        ids, plain = reference.encode(PROMPT), greedy(bridge, 4)
        with refused_unless_declared(bridge, "lora_adapter"):
            tuned, beside = bridge.complete_batch(
                [ids] * 2, [plain.replace(lora_adapter=lora_adapter), plain]
            )
            with adapted(reference):
                self.assert_continues(tuned, ids, reference)
            self.assert_continues(beside, ids, reference)

    def test_a_turn_with_an_adapter_uses_no_cache_that_was_made_without(
        self, bridge: Bridge, reference: Reference, lora_adapter: str
    ) -> None:
        session = bridge.session()
        with refused_unless_declared(bridge, "lora_adapter"):
            session.complete(PROMPT, greedy(bridge, 1))
            result = session.complete(" and", greedy(bridge, 2, lora_adapter=lora_adapter))
            with adapted(reference):
                self.assert_continues(result, result.prompt_token_ids, reference)
