"""Writes `_config.json` in llm-jp-eval-inference's format: the config, sizes and times."""

import time
from pathlib import Path

from promptwire.batch import BatchSummary
from promptwire.engine_bridge import AsyncBridge
from promptwire.evaluation._datasets import Dataset
from promptwire.inputs._json import dump
from promptwire.inputs._system import replace_file

_SUMMED = ("num_prompt", "sum_input_len", "sum_seq_len")
_GREATEST = ("max_input_len", "max_output_len", "max_seq_len")


class RunRecord:
    """The sizes and times of a run, collected dataset by dataset."""

    def __init__(self, config: dict[str, object], model: str, started: float) -> None:
        self._config = config
        self._last = started
        self._prompts_config: object = {}
        self._profiles: dict[str, dict[str, int]] = {}
        self._seconds: dict[str, float] = {}
        self._benchmark: dict[str, object] = {"model": model}
        self._start_seconds = 0.0

    def engine_started(self, bridge: AsyncBridge) -> None:
        self._start_seconds = self._lap()
        self._benchmark["lib"] = f"promptwire ({bridge.capabilities.name})"
        self._benchmark["max_len"] = bridge.preprocessor.model.max_model_len

    def add(self, dataset: Dataset, max_tokens: int, summary: BatchSummary) -> None:
        self._prompts_config = self._prompts_config or dataset.tree.get("config") or {}
        self._seconds[dataset.name] = self._lap()
        self._profiles[dataset.name] = {
            "num_prompt": summary.rows,
            "max_input_len": summary.longest_prompt,
            "sum_input_len": summary.prompt_tokens,
            "max_output_len": max_tokens,
            "max_seq_len": summary.longest_prompt + max_tokens,
            "sum_seq_len": summary.prompt_tokens + max_tokens * summary.rows,
        }

    def write(self, path: Path) -> None:
        profiles = self._profiles.values()
        total = {key: sum(profile[key] for profile in profiles) for key in _SUMMED}
        total |= {key: max(profile[key] for profile in profiles) for key in _GREATEST}
        start, running = self._start_seconds, sum(self._seconds.values())
        info = {
            "dump_prompts_config": self._prompts_config,
            "dataset_profiles": self._profiles | {"(total)": total},
            "benchmark": self._benchmark
            | {"init": start, "infer": running, "total": start + running},
            "time_profile": {"(init)": start, "(infer)": running} | self._seconds,
        }
        tree = self._config | {"inference_result_info": info}
        replace_file(path, dump(tree, indent=1, allow_nan=True) + "\n")

    def _lap(self) -> float:
        """The seconds since the previous call, or since the run started."""
        before, self._last = self._last, time.monotonic()
        return self._last - before
