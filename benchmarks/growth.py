"""Time and memory at ten times each size, against how much more work that is."""

import functools
import gc
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.contenders import BERT, SMOLLM, SMOLVLM, T5, US
from benchmarks.memory import peak_growth
from benchmarks.rows import Row
from benchmarks.worker import Worker

TOLERANCE = 1.25
"""How far the cost of a unit of work may rise and still count as level, given the noise."""

_SCALES = (1, 10)
_LONG_CONTEXT = "SmolLM2 with room for a million tokens"
# The name, workload and model, and how many times the work is at ten times the size.
_CASES = (
    ("20,000 short prompts", "short", SMOLLM, 10),
    ("64 prompts of 30,000 words", "long", _LONG_CONTEXT, 10),
    ("5,000 prompts that share 2,000 words", "shared", SMOLLM, 10),
    ("A chat of 500 turns, whole at each turn", "chat", _LONG_CONTEXT, 100),
    ("A session of 500 turns", "session", _LONG_CONTEXT, 10),
    ("20,000 short prompts, T5", "short", T5, 10),
    ("20,000 short prompts, BERT", "short", BERT, 10),
    ("A new photo of 12 megapixels", "new_photo", SMOLVLM, 10),
    ("A photo of 12 megapixels seen before", "seen_photo", SMOLVLM, 10),
    ("A 10 MB text with truncation", "huge_text", SMOLLM, 10),
)


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        for name, workload, model, work in _CASES:
            small, large = worker.call("growth.measure", workload, model, [seed, name], repeats)
            for what, unit in (("time", "ms"), ("memory", "MB")):
                figures = {"1x": small[what], "10x": large[what]}
                if what == "memory":
                    figures["10x, whole process"] = large["process"]
                else:
                    figures |= {"1x, collector": small["gc"], "10x, collector": large["gc"]}
                value = large[what] / small[what] / work
                label = f"x the {what} per unit of work"
                yield Row("growth", f"{name}, {what}", value, label, None, TOLERANCE, figures, unit)


def measure(workload: str, model: str, seed: object, repeats: int) -> list[dict[str, float]]:
    """At each size: the median time, the peak of Python's and NumPy's memory, and the process's."""
    source = _long_context_folder().name if model == _LONG_CONTEXT else model

    def prepare(scale: int, repeat: int) -> workloads.Run:
        return workloads.prepare(workload, US, source, [seed, scale, repeat], scale)

    process = {scale: peak_growth(prepare(scale, -1)) for scale in _SCALES}
    times: dict[int, list[tuple[float, float]]] = {scale: [] for scale in _SCALES}
    for repeat in range(repeats):
        # The sizes take turns, so that a slow minute hits both.
        for scale in _SCALES:
            times[scale].append(_milliseconds(prepare(scale, repeat)))
    return [
        {
            "time": statistics.median(whole for whole, _ in times[scale]),
            "gc": statistics.median(collecting for _, collecting in times[scale]),
            "memory": _traced_megabytes(prepare(scale, repeats)),
            "process": process[scale],
        }
        for scale in _SCALES
    ]


def _milliseconds(run: workloads.Run) -> tuple[float, float]:
    """The whole time, and the part of it that Python's garbage collector took."""
    # A full collection costs the same at any size, and falls on whichever run is next.
    gc.collect()
    marks: list[float] = []
    gc.callbacks.append(lambda phase, info: marks.append(time.perf_counter()))
    start = time.perf_counter()
    results = run()
    seconds = time.perf_counter() - start
    gc.callbacks.pop()
    del results
    return 1000 * seconds, 1000 * (sum(marks[1::2]) - sum(marks[::2]))


def _traced_megabytes(run: workloads.Run) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@functools.cache
def _long_context_folder() -> tempfile.TemporaryDirectory[str]:
    from transformers import AutoConfig, AutoTokenizer

    folder = tempfile.TemporaryDirectory()
    AutoConfig.from_pretrained(SMOLLM, max_position_embeddings=2**20).save_pretrained(folder.name)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder.name)
    return folder
