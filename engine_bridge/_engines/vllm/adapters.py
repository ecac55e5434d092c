"""LoRA adapters, loaded before their first request, since a bad one in a request kills vLLM."""

import asyncio
import functools
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.shared.checkpoint import build_skeleton
from promptwire.engine_bridge._engines.vllm.failures import account, while_alive
from promptwire.inputs import EngineError, InputError, UnsupportedError

if TYPE_CHECKING:
    from promptwire.preprocess._model import ModelInfo

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MATRIX = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


class Adapters:
    """The adapters of one engine. A folder that is written again counts as a new adapter."""

    def __init__(self, llm: AsyncLLM, model: "ModelInfo") -> None:
        self._llm = llm
        self._model = model
        self._numbers = itertools.count(1)
        self._downloads: dict[str, Path] = {}
        self._loaded: dict[Path, tuple[list[int], LoRARequest]] = {}
        self._loading = asyncio.Lock()

    async def request(self, name: str) -> LoRARequest:
        folder, version = await asyncio.to_thread(self._find, name)
        async with self._loading:
            known = self._loaded.get(folder)
            if known is None or known[0] != version:
                known = self._loaded[folder] = version, await self._load(name, folder)
        return known[1]

    def _find(self, name: str) -> tuple[Path, list[int]]:
        try:
            folder = Path(name).expanduser().resolve()
            if not folder.is_dir():
                if name not in self._downloads:
                    path = snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS])
                    self._downloads[name] = Path(path)
                folder = self._downloads[name]
        except Exception as error:
            raise InputError(
                f"lora_adapter {name!r} is no folder, and the hub did not give it: {account(error)}"
            ) from error
        version: list[int] = []
        for file in (folder / _CONFIG, folder / _WEIGHTS):
            if not file.is_file():
                raise InputError(f"lora_adapter {name!r} has no {file.name}")
            status = file.stat()
            version += (status.st_ino, status.st_size, status.st_mtime_ns)
        return folder, version

    async def _load(self, name: str, folder: Path) -> LoRARequest:
        await asyncio.to_thread(self._check_shapes, name, folder)
        number = next(self._numbers)
        # The name is part of the prefix cache's key.
        adapter = LoRARequest(f"adapter-{number}", number, str(folder))
        try:
            await while_alive(self._llm, self._llm.add_lora(adapter))
        except EngineError:
            raise
        except Exception as error:
            reason = account(error).removeprefix("Call to add_lora method failed: ")
            raise InputError(f"vLLM cannot load lora_adapter {name!r}: {reason}") from error
        return adapter

    def _check_shapes(self, name: str, folder: Path) -> None:
        """vLLM pads an adapter that was made for a narrower model, and runs it."""
        try:
            with safe_open(folder / _WEIGHTS, framework="pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"lora_adapter {name!r} has a broken {_WEIGHTS}: {error}") from error
        for key, shape in shapes.items():
            if (match := _MATRIX.fullmatch(key)) and (sizes := self._layers.get(match["module"])):
                size, wanted = (
                    (shape[-1], sizes[0]) if match["side"] == "A" else (shape[0], sizes[1])
                )
                if size != wanted:
                    raise InputError(
                        f"lora_adapter {name!r} was made for another model: "
                        f"{key} is for {size} features, but the layer has {wanted}"
                    )

    @functools.cached_property
    def _layers(self) -> dict[str, tuple[int, int]]:
        """Each linear layer's inputs and outputs, where transformers knows the model."""
        try:
            modules = build_skeleton(self._model).named_modules()
        except UnsupportedError:
            return {}
        return {
            name: (module.in_features, module.out_features)
            for name, module in modules
            if isinstance(module, torch.nn.Linear)
        }
