"""Runs one dataset as a batch, and makes its `*.eval-generated.json` from the results."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptwire.batch import BatchSummary, BridgeWorker, Job, run
from promptwire.evaluation._config import Config
from promptwire.evaluation._datasets import Dataset
from promptwire.evaluation._settings import ModelSettings
from promptwire.inputs import InputError
from promptwire.inputs._json import dump, encode
from promptwire.inputs._system import replace_file
from promptwire.inputs._values import check_text
from promptwire.preprocess import InputPreprocessor, pipeline_of

# llm-jp-eval-inference seeds its process with this, so a config with no seed is reproducible too.
_DEFAULT_SEED = 42
_COPIED = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")


def reply_length(settings: ModelSettings, dataset: Dataset, notify: Callable[[str], object]) -> int:
    """The `max_tokens` of each sample: the dataset's own, unless the config replaces or caps it."""
    if settings.max_tokens_override is not None:
        return settings.max_tokens_override
    if (cap := settings.max_tokens_cap) is not None and cap < dataset.max_tokens:
        notify(
            f"{dataset.name} asks for up to {dataset.max_tokens:,} tokens, "
            f"but generation_config.max_new_tokens allows {cap:,}"
        )
        return cap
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
    """Run the dataset, or resume it. The caller must hold the lock on `folder`."""
    params, model = config.settings.params, worker.bridge.preprocessor.model
    max_length = config.truncate_to and min(config.truncate_to, model.max_model_len)
    fills_context = (max_length or 0) >= worker.bridge.max_model_len
    job = Job(
        params.replace(max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens)),
        max_length=max_length,
        truncate="right" if max_length else None,
        leaves_room=fills_context and not model.is_encoder_decoder,
    )
    prompts, results, generated = _files(folder, dataset.name)
    await asyncio.to_thread(_write_prompts, config, dataset, worker.bridge.preprocessor, prompts)
    summary = await run(worker, job, prompts, results, overwrite=False, progress=progress)
    await asyncio.to_thread(_write_generated, dataset, results, generated)
    return summary


def delete_dataset_files(folder: Path, name: str) -> None:
    for path in _files(folder, name):
        path.unlink(missing_ok=True)


def _files(folder: Path, name: str) -> tuple[Path, Path, Path]:
    return (
        folder / "batch" / f"{name}.prompts.jsonl",
        folder / "batch" / f"{name}.results.jsonl",
        folder / f"{name}.eval-generated.json",
    )


def _write_prompts(config: Config, dataset: Dataset, pre: InputPreprocessor, path: Path) -> None:
    params, lines = config.settings.params, []
    for index, sample in enumerate(dataset.samples):
        row = _prompt(config, sample, pre)
        if params.seed is None and params.temperature:
            row["sampling_params"] = {"seed": _DEFAULT_SEED + index * params.n}
        lines.append(dump(row) + "\n")
    replace_file(path, "".join(lines))


def _prompt(config: Config, sample: dict[str, object], pre: InputPreprocessor) -> dict[str, object]:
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
        # Text that cannot be tokenized is left as text, so that the batch run reports the error.
        with suppress(InputError):
            text = check_text(text, "prompt", pre.limits)
            ids = pipeline_of(pre).tokenizer.encode(text, add_special_tokens=False)
            return {"prompt_token_ids": ids}
    return {"prompt": text}


def _write_generated(dataset: Dataset, results: Path, path: Path) -> None:
    with open(results, "rb") as lines:
        samples = [
            sample | _reply_fields(json.loads(line))
            for sample, line in zip(dataset.samples, lines, strict=True)
        ]
    replace_file(path, dump(dataset.tree | {"samples": samples}, indent=1, allow_nan=True) + "\n")


def _reply_fields(record: dict[str, Any]) -> dict[str, object]:
    if "error" in record:
        return {"generated": "", "generation_error": record["error"]["message"]}
    fields = {"generated": record["text"]} | {key: record[key] for key in _COPIED if key in record}
    if "outputs" in record:
        fields["generated_sequences"] = [output["text"] for output in record["outputs"]]
    return fields
