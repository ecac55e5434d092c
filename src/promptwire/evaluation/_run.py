"""An evaluation from end to end."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptwire._terminal import printable
from promptwire.batch._blocking import run_alone
from promptwire.batch._locking import try_lock
from promptwire.batch._records import BatchSummary
from promptwire.batch._runner import DEFAULT_CONCURRENCY
from promptwire.batch._worker import BridgeWorker
from promptwire.engine_bridge import Engine
from promptwire.evaluation._config import Config, read_config
from promptwire.evaluation._dataset_run import forget_dataset, reply_length, run_dataset
from promptwire.evaluation._datasets import find_datasets, read_dataset
from promptwire.evaluation._opening import Choices, locate_model, open_bridge
from promptwire.evaluation._run_record import RunRecord
from promptwire.inputs import InputError
from promptwire.inputs._values import check_int, checks_keywords

_log = logging.getLogger("promptwire")


@dataclass(frozen=True, kw_only=True)
class EvaluationSummary:
    output_dir: Path
    datasets: dict[str, BatchSummary]
    """By `target_dataset`. The `line` of an error is its sample's position, counted from 1."""

    @property
    def failed(self) -> int:
        """How many samples have an error in place of a reply."""
        return sum(summary.failed for summary in self.datasets.values())


@checks_keywords
def run_evaluation(
    config: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    engine: str | Sequence[str] | Engine = "auto",
    dtype: str = "auto",
    device: str | None = None,
    engine_options: Mapping[str, Any] | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    overwrite: bool = False,
    progress: bool = True,
    notify: Callable[[str], object] = _log.warning,
) -> EvaluationSummary:
    """Run an llm-jp-eval-inference config, and write each `*.eval-generated.json`.

    An interrupted run resumes. `model` replaces the config's model and tokenizer, and `overrides`
    any setting, by its dotted name. `notify` is told, once, of the settings that do not apply.
    """
    started = time.monotonic()
    capacity = check_int(concurrency, "concurrency", 1, 2**16)
    choices = Choices(
        engine=engine, dtype=dtype, device=device, engine_options=engine_options or {}
    )
    checked = read_config(config, overrides or {})
    settings, root = checked.settings, checked.root
    name = locate_model(settings, None if model is None else os.fspath(model), notify)
    paths = find_datasets(root.prompt_json_path)
    run_name = root.run_name or name.strip("./\\").replace("/", "--").replace("\\", "--") or "model"
    folder = Path(os.path.expanduser(root.output_base_dir), run_name)
    bridge = open_bridge(settings, choices, notify)
    record = RunRecord(checked.tree | {"run_name": run_name}, name, started)

    async def work() -> dict[str, BatchSummary]:
        summaries = {}
        try:
            if root.apply_chat_template:
                await bridge.preprocess(_probe_chat(checked))
            for reason, places in settings.unused.items():
                notify(f"not applied, since {reason}: {', '.join(places)}")
            with _locked(folder):
                worker = BridgeWorker(bridge, capacity)
                await bridge.start()
                record.engine_started(bridge)
                if overwrite:
                    # All at once, so that a new run that is cut short resumes beside no old file.
                    for dataset_name in paths:
                        forget_dataset(folder, dataset_name)
                for path in paths.values():
                    dataset = await asyncio.to_thread(read_dataset, path)
                    max_tokens = reply_length(checked, dataset, notify)
                    if not root.apply_chat_template and any(
                        sample.get("system_prompt") for sample in dataset.samples
                    ):
                        notify(f"{dataset.name}: system_prompt needs apply_chat_template to apply")
                    summaries[dataset.name] = summary = await run_dataset(
                        worker,
                        checked,
                        dataset,
                        max_tokens,
                        folder,
                        progress=progress and printable(dataset.name),
                    )
                    record.add(dataset, max_tokens, summary)
                record.write(folder / "_config.json")
        finally:
            await bridge.aclose()
        return summaries

    return EvaluationSummary(output_dir=folder, datasets=run_alone(work))


def _probe_chat(config: Config) -> Any:
    """A missing or broken template is then one error, and not one for each sample."""
    messages = [{"role": "user", "content": "Hi"}]
    return {"messages": messages, "chat_template_kwargs": config.template_kwargs}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (folder / "batch").mkdir(parents=True, exist_ok=True)
    with open(folder / "batch" / "lock", "ab", buffering=0) as file:
        if not try_lock(file):
            raise InputError(f"another run is writing {folder}; wait for it, or change run_name")
        yield
