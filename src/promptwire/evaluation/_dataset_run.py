"""Runs one dataset as a batch, and makes its `*.eval-generated.json` from the results."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptwire.batch._records import BatchSummary
from promptwire.batch._runner import Job, run
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import AsyncBridge
from promptwire.evaluation._config import Config
from promptwire.evaluation._datasets import Dataset
from promptwire.inputs import InputError
from promptwire.inputs._json import dump, encode
from promptwire.inputs._system import replace_file
from promptwire.inputs._values import check_text
from promptwire.preprocess import InputPreprocessor, pipeline_of

# The tool seeds its whole process with this, so its runs repeat even with no seed in the config.
_DEFAULT_SEED = 42
_COPIED = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")


def reply_length(config: Config, dataset: Dataset, notify: Callable[[str], object]) -> int:
    settings = config.settings
    if settings.fixed_tokens is not None:
        return settings.fixed_tokens
    if settings.most_tokens is not None and settings.most_tokens < dataset.max_tokens:
        notify(
            f"{dataset.name} asks for up to {dataset.max_tokens:,} tokens, "
            f"but generation_config.max_new_tokens allows {settings.most_tokens:,}"
        )
        return settings.most_tokens
    return dataset.max_tokens


async def run_dataset(
    worker: BridgeWorker,
    config: Config,
    dataset: Dataset,
    max_tokens: int,
    folder: Path,
    *,
    progress: bool | str,
) -> BatchSummary:
    """The caller holds the folder's lock."""
    params, model = config.settings.params, worker.bridge.preprocessor.model
    max_length = config.truncate_to and min(config.truncate_to, model.max_model_len)
    job = Job(
        params.replace(max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens)),
        max_length=max_length,
        truncate="right" if max_length else None,
        leaves_room=_fills_context(max_length or 0, worker.bridge),
    )
    prompts, results, generated = _files(folder, dataset.name)
    lines = _lines(config, dataset, worker.bridge.preprocessor)
    await asyncio.to_thread(lambda: replace_file(prompts, "".join(lines)))
    summary = await run(worker, job, prompts, results, overwrite=False, progress=progress)
    await asyncio.to_thread(_write_generated, dataset, results, generated)
    return summary


def _fills_context(length: int, bridge: AsyncBridge) -> bool:
    return length >= bridge.max_model_len and not bridge.preprocessor.model.is_encoder_decoder


def forget_dataset(folder: Path, name: str) -> None:
    for path in _files(folder, name):
        path.unlink(missing_ok=True)


def _files(folder: Path, name: str) -> tuple[Path, Path, Path]:
    return (
        folder / "batch" / f"{name}.prompts.jsonl",
        folder / "batch" / f"{name}.results.jsonl",
        folder / f"{name}.eval-generated.json",
    )


def _lines(config: Config, dataset: Dataset, preprocessor: InputPreprocessor) -> Iterator[str]:
    params = config.settings.params
    for index, sample in enumerate(dataset.samples):
        row = _prompt(config, sample, preprocessor)
        if params.seed is None and params.temperature:
            row["sampling_params"] = {"seed": _DEFAULT_SEED + index * params.n}
        yield dump(row) + "\n"


def _prompt(
    config: Config, sample: dict[str, Any], preprocessor: InputPreprocessor
) -> dict[str, Any]:
    text = sample["prompt"]
    if config.root.apply_chat_template:
        messages = [{"role": "user", "content": text}]
        if system := sample.get("system_prompt"):
            messages.insert(0, {"role": "system", "content": system})
        return {
            "messages": messages,
            "chat_template_kwargs": encode(config.template_kwargs) or None,
        }
    if not config.add_special_tokens:
        # Text that cannot be tokenized stays text, and the run gives it its error record.
        with suppress(InputError):
            check_text(text, "prompt", preprocessor.limits)
            tokenizer = pipeline_of(preprocessor).tokenizer
            return {"prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}
    return {"prompt": text}


def _write_generated(dataset: Dataset, results: Path, path: Path) -> None:
    with open(results, "rb") as lines:
        samples = [
            sample | _reply_fields(json.loads(line))
            for sample, line in zip(dataset.samples, lines, strict=True)
        ]
    replace_file(path, dump(dataset.tree | {"samples": samples}, indent=1, allow_nan=True) + "\n")


def _reply_fields(record: dict[str, Any]) -> dict[str, Any]:
    if "error" in record:
        return {"generated": "", "generation_error": record["error"]["message"]}
    fields = {"generated": record["text"]} | {key: record[key] for key in _COPIED if key in record}
    if "outputs" in record:
        fields["generated_sequences"] = [output["text"] for output in record["outputs"]]
    return fields
