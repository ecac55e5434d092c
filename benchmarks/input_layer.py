"""Prompts to ids, beside vLLM's renderer and transformers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import (
    BARE,
    BERT,
    RENDERERS,
    SMOLLM,
    SMOLVLM,
    T5,
    TRANSFORMERS,
    US,
    VLLM,
    VLLM_FAST,
)
from benchmarks.rows import Row, speedup
from benchmarks.worker import BenchmarkError, Worker

_PEERS = (VLLM_FAST, VLLM, TRANSFORMERS)
_WHOLE_CHAT = "promptwire, whole chat"
_FULL_REPEATS = 3
_SETTLE_SECONDS = 0.03


class Case(NamedTuple):
    name: str
    workload: str
    model: str
    peers: tuple[str, ...]
    target: float
    process: str | None = None
    """The contender in whose process all of them run. By default each has its own."""


CASES = {
    "text": (
        Case("2,000 prompts of 24 words", "short", SMOLLM, (*_PEERS, BARE), 5),
        Case("64 prompts of 3,000 words", "long", SMOLLM, (*_PEERS, BARE), 1.2),
        Case("500 prompts that share 2,000 words", "shared", SMOLLM, (*_PEERS, BARE), 1.8),
    ),
    "chat": (
        Case("A chat of 50 turns, whole at each turn", "chat", SMOLLM, (*_PEERS, RENDERERS), 2),
        Case(
            "A chat of ordinary prose, in one process",
            "prose_chat",
            SMOLLM,
            (VLLM_FAST,),
            2,
            VLLM_FAST,
        ),
        Case("The first chat as a session", "session", SMOLLM, (_WHOLE_CHAT,), 1),
    ),
    "families": (
        Case("2,000 prompts, T5's tokenizer", "short", T5, (TRANSFORMERS,), 1),
        Case("2,000 prompts, BERT's tokenizer", "short", BERT, (TRANSFORMERS,), 1),
    ),
    "images": (
        Case("A new 1280x960 photo", "new_photo", SMOLVLM, _PEERS, 1),
        Case("A photo seen before, under new text", "seen_photo", SMOLVLM, _PEERS, 1),
    ),
}


def run(groups: list[str], repeats: int, seed: int) -> Iterator[Row]:
    """The rows of these groups, which share one process for each contender."""
    cases = [(group, case) for group in groups for case in CASES[group]]
    names = {US, *(peer for _, case in cases for peer in case.peers)} - {_WHOLE_CHAT}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(VLLM_USE_FASTOKENS=str(int(name == VLLM_FAST))))
            for name in names
        }
        for group, case in cases:
            yield speedup(group, case.name, _times(case, workers, repeats, seed), case.target)


def _times(
    case: Case, workers: dict[str, Worker], repeats: int, seed: int
) -> dict[str, list[float]]:
    names = [US, *case.peers]
    times: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(-1, repeats):
        if repeat == _FULL_REPEATS:
            # A peer that is far behind the fastest sets no target, so it need not run on.
            best = min(median(times[name]) for name in case.peers if name != BARE)
            names = [name for name in names if name == US or median(times[name]) < 3 * best]
        # They take turns, in a changing order, so that a slow moment hits no one alone.
        names = names[1:] + names[:1]
        hashes = {}
        for name in names:
            who, workload = (US, "chat") if name == _WHOLE_CHAT else (name, case.workload)
            # The last contender's threads spin for a moment after their work.
            time.sleep(_SETTLE_SECONDS)
            seconds, hashes[name] = workers[case.process or who].call(
                "workloads.measure", workload, who, case.model, [seed, case.name, repeat]
            )
            if repeat >= 0:
                times[name].append(seconds)
        if differing := [name for name in names if hashes[name] != hashes[US]]:
            raise BenchmarkError(f"{case.name}: our ids differ from those of {differing}")
    return times
