"""`run_evaluation`: reads a config, starts the engine, and runs each dataset."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from promptwire._terminal import printable
from promptwire.batch import (
    DEFAULT_CONCURRENCY,
    BatchSummary,
    BridgeWorker,
    run_on_new_loop,
)
from promptwire.engine_bridge import AsyncBridge, Engine
from promptwire.evaluation._bridge import create_bridge, locate_model
from promptwire.evaluation._config import Config, read_config
from promptwire.evaluation._dataset_run import delete_dataset_files, reply_length, run_dataset
from promptwire.evaluation._datasets import find_datasets, read_dataset
from promptwire.evaluation._run_record import RunRecord
from promptwire.inputs import InputError
from promptwire.inputs._system import try_lock
from promptwire.inputs._values import check_int, checks_keywords

_log = logging.getLogger("promptwire")


@dataclass(frozen=True, kw_only=True)
class EvaluationSummary:
    """The outcome of `run_evaluation`."""

    output_dir: Path
    """The folder that holds the generated files."""
    datasets: dict[str, BatchSummary]
    """By `target_dataset`. The `line` of an error is its sample's position, counted from 1."""

    @property
    def failed(self) -> int:
        """How many samples have an error in key of a reply."""
        return sum(summary.failed for summary in self.datasets.values())


@checks_keywords
def run_evaluation(
    config: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    engine: str | Sequence[str] | Engine = "auto",
    dtype: str = "auto",
    device: str | None = None,
    engine_options: Mapping[str, object] | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    overwrite: bool = False,
    progress: bool = True,
    notify: Callable[[str], object] = _log.warning,
) -> EvaluationSummary:
    """Run an llm-jp-eval-inference config, and write a `*.eval-generated.json` for each dataset.

    Calling it again after an interruption resumes the run.

    Args:
        config: The path of the config file.
        model: A hub name or a folder that replaces the config's model and tokenizer.
        overrides: New values for settings of the config, by dotted name, such as `runner.tp`.
        engine: An engine's name, one or more server URLs, or an `Engine`, as for a bridge.
        dtype: Overrides the config's dtype, unless it is "auto".
        device: Overrides the config's device.
        engine_options: The engine's own options. They override those derived from the config.
        concurrency: How many samples are sent to the engine at once.
        overwrite: Discard the earlier results of these datasets instead of resuming.
        progress: Show a progress bar on standard error.
        notify: Called with each note, such as the list of settings that are not applied. By
            default, notes are logged as warnings.

    Returns:
        The output folder, and a summary of each dataset. A sample that cannot run is counted
        there and raises no error.

    Raises:
        InputError: The config or a prompt file is invalid, the output folder holds a different
            run, or another run is writing to it.
        UnsupportedError: A setting that would change the replies cannot be applied.
        EngineError: The engine failed. The run can be resumed.
        OSError: A file cannot be read or written.
    """
    started = time.monotonic()
    capacity = check_int(concurrency, "concurrency", 1, 2**16)
    checked = read_config(config, overrides or {})
    settings, root = checked.settings, checked.root
    name = locate_model(settings, None if model is None else os.fspath(model), notify)
    paths = find_datasets(root.prompt_json_path)
    run_name = root.run_name or name.strip("./\\").replace("/", "--").replace("\\", "--") or "model"
    folder = Path(os.path.expanduser(root.output_base_dir), run_name)
    bridge = create_bridge(settings, engine, dtype, device, engine_options or {}, notify)
    record = RunRecord(checked.tree | {"run_name": run_name}, name, started)

    async def run_datasets() -> dict[str, BatchSummary]:
        summaries = {}
        async with aclosing(bridge):
            await _check_chat_template(bridge, checked)
            for reason, keys in settings.unused.items():
                notify(f"not applied, since {reason}: {', '.join(keys)}")
            with _locked(folder):
                worker = BridgeWorker(bridge, capacity)
                await bridge.start()
                record.engine_started(bridge)
                if overwrite:
                    # Delete all now, or an interrupted run would later resume from old files.
                    for dataset_name in paths:
                        delete_dataset_files(folder, dataset_name)
                for path in paths.values():
                    dataset = await asyncio.to_thread(read_dataset, path)
                    max_tokens = reply_length(settings, dataset, notify)
                    has_system = any(sample.get("system_prompt") for sample in dataset.samples)
                    if has_system and not root.apply_chat_template:
                        notify(f"{dataset.name}: system_prompt needs apply_chat_template to apply")
                    label = progress and printable(dataset.name)
                    summaries[dataset.name] = await run_dataset(
                        worker, checked, dataset, max_tokens, folder, progress=label
                    )
                    record.add(dataset, max_tokens, summaries[dataset.name])
                record.write(folder / "_config.json")
        return summaries

    return EvaluationSummary(output_dir=folder, datasets=run_on_new_loop(run_datasets()))


async def _check_chat_template(bridge: AsyncBridge, config: Config) -> None:
    """Report a missing or broken template once, instead of for each sample."""
    if config.root.apply_chat_template:
        message = {"role": "user", "content": "Hi"}
        await bridge.preprocess(
            {"messages": [message], "chat_template_kwargs": config.template_kwargs}
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (folder / "batch").mkdir(parents=True, exist_ok=True)
    with open(folder / "batch" / "lock", "ab", buffering=0) as file:
        if not try_lock(file):
            raise InputError(f"another run is writing {folder}; wait for it, or change run_name")
        yield
