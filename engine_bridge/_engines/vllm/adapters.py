"""LoRA adapters. Each is loaded before its first request, since a bad one there kills vLLM."""

import asyncio
import functools
import itertools
import re
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.shared.checkpoint import build_skeleton
from promptwire.engine_bridge._engines.vllm.errors import error_text, while_alive
from promptwire.inputs import EngineError, InputError, UnsupportedError
from promptwire.preprocess import ModelInfo

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_EMBEDDING = re.compile(r"(?:^|\.)(?:(?P<head>lm_head)\.lora_|(?P<table>\w+)\.lora_embedding_)[AB]")
_MATRIX = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


class Adapters:
    """The loaded adapters of one engine. A folder whose files change is a new adapter."""

    def __init__(self, llm: AsyncLLM, model: ModelInfo) -> None:
        self._llm = llm
        self._model = model
        self._numbers = itertools.count(1)
        self._downloads: dict[str, Path] = {}
        self._loaded: dict[Path, tuple[list[int], LoRARequest]] = {}
        self._loading = asyncio.Lock()

    async def request(self, name: str) -> LoRARequest:
        """vLLM's handle for a folder or a hub name. The adapter is loaded if it is new."""
        folder, version = await asyncio.to_thread(self._find, name)
        async with self._loading:
            known = self._loaded.get(folder)
            if known is None or known[0] != version:
                known = self._loaded[folder] = version, await self._load(name, folder)
        return known[1]

    def forget(self) -> None:
        """Load each adapter again before its next request. New weights may have unloaded it."""
        self._loaded.clear()

    def _find(self, name: str) -> tuple[Path, list[int]]:
        """The adapter's folder, and a version that changes whenever one of its files does."""
        try:
            folder = Path(name).expanduser().resolve()
            if not folder.is_dir():
                if name not in self._downloads:
                    path = snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS])
                    self._downloads[name] = Path(path)
                folder = self._downloads[name]
        except Exception as error:
            raise InputError(
                f"lora_adapter {name!r} is no folder, and the hub did not give it: "
                + error_text(error)
            ) from error
        version: list[int] = []
        for file in (folder / _CONFIG, folder / _WEIGHTS):
            if not file.is_file():
                raise InputError(f"lora_adapter {name!r} has no {file.name}")
            status = file.stat()
            version += (status.st_ino, status.st_size, status.st_mtime_ns)
        return folder, version

    async def _load(self, name: str, folder: Path) -> LoRARequest:
        await asyncio.to_thread(self._check_tensors, name, folder)
        number = next(self._numbers)
        # The name is part of the prefix cache's key.
        adapter = LoRARequest(f"adapter-{number}", number, str(folder))
        try:
            await while_alive(self._llm, self._llm.add_lora(adapter))
        except EngineError:
            raise
        except Exception as error:
            reason = error_text(error).removeprefix("Call to add_lora method failed: ")
            raise InputError(f"vLLM cannot load lora_adapter {name!r}: {reason}") from error
        return adapter

    def _check_tensors(self, name: str, folder: Path) -> None:
        """Refuse an adapter that vLLM would pad to fit the model, or would apply only in part."""
        try:
            with safe_open(folder / _WEIGHTS, framework="pt") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"lora_adapter {name!r} has a broken {_WEIGHTS}: {error}") from error
        for key, shape in shapes.items():
            if match := _EMBEDDING.search(key):
                self._check_is_applied(name, match["head"] or match["table"])
            if (match := _MATRIX.fullmatch(key)) and (sizes := self._layers.get(match["module"])):
                axis = -1 if match["side"] == "A" else 0
                size, wanted = shape[axis], sizes[axis]
                if size != wanted:
                    raise InputError(
                        f"lora_adapter {name!r} was made for another model: "
                        f"{key} is for {size} features, but the layer has {wanted}"
                    )

    def _check_is_applied(self, name: str, module: str) -> None:
        config = self._llm.vllm_config.lora_config
        if config is not None and config.target_modules is not None:
            if not any(target.split(".")[-1] == module for target in config.target_modules):
                raise UnsupportedError(
                    f"lora_adapter {name!r} changes {module}, which vLLM would ignore; "
                    "add it to lora_target_modules in engine_options"
                )
        # vLLM 0.32 has no such option, and always applies them.
        elif not getattr(config, "enable_embedding_modules", True):
            raise UnsupportedError(
                f"lora_adapter {name!r} changes {module}, which vLLM would ignore; "
                'start it with engine_options={"enable_lora_embedding_modules": True}'
            )

    @functools.cached_property
    def _layers(self) -> dict[str, tuple[int, int]]:
        """The weight shape of each linear layer. Empty if transformers cannot build the model."""
        try:
            modules = build_skeleton(self._model).named_modules()
        except UnsupportedError:
            return {}
        return {
            name: (module.out_features, module.in_features)
            for name, module in modules
            if isinstance(module, torch.nn.Linear)
        }
