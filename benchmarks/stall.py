"""The event loop's longest wait while a bridge preprocesses."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import SMOLLM, SMOLVLM, US, load
from benchmarks.corpus import Corpus
from benchmarks.rows import Row
from benchmarks.worker import Worker
from benchmarks.workloads import decoded

_TICK = 0.001
_CASES = {
    "photos": "Longest loop stall, 4 photos at once",
    "texts": "Longest loop stall, 64 texts of 3,000 words at once",
    "huge": "Longest loop stall, a 10 MB text with truncation",
}


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        for case, name in _CASES.items():
            first, *stalls = worker.call("stall.measure", case, repeats, seed)
            figures = {"median of the repeats": statistics.median(stalls), "the warm-up": first}
            yield Row("stall", name, max(stalls), "ms", None, 20, figures, samples={US: stalls})


def measure(case: str, repeats: int, seed: int) -> list[float]:
    """The longest stall of a warm-up and of each repeat, in milliseconds."""
    from promptwire import AsyncBridge
    from promptwire.testing import ScriptedEngine

    pre = load(US, SMOLVLM if case == "photos" else SMOLLM).pre

    async def main() -> list[float]:
        async with AsyncBridge(pre, engine=ScriptedEngine("")) as bridge:
            batches = (_prompts(case, Corpus([seed, repeat])) for repeat in range(repeats + 1))
            return [await _longest_stall(bridge, prompts) for prompts in batches]

    return asyncio.run(main())


def _prompts(case: str, corpus: Corpus) -> list[Any]:
    if case == "photos":
        photos = [corpus.photo(), corpus.photo(), decoded(corpus.photo()), decoded(corpus.photo())]
        return [{"prompt": "<image>", "multi_modal_data": {"image": photo}} for photo in photos]
    return corpus.texts(64, 3000) if case == "texts" else [corpus.text(2_000_000)[: 10**7]]


async def _longest_stall(bridge: Any, prompts: list[Any]) -> float:
    async def one(prompt: Any) -> Any:
        return await bridge.preprocess(prompt, truncate="left")

    work = asyncio.gather(*map(one, prompts))
    longest = 0.0
    while not work.done():
        start = time.perf_counter()
        await asyncio.sleep(_TICK)
        longest = max(longest, time.perf_counter() - start - _TICK)
    await work
    return 1000 * longest
