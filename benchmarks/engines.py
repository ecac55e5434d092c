"""Generation through the bridge, beside the same engine called directly."""

import asyncio
import functools
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from benchmarks.contenders import SMOLLM, US
from benchmarks.corpus import Corpus
from benchmarks.growth import TOLERANCE
from benchmarks.rows import Row, speedup
from benchmarks.worker import BenchmarkError, Worker

_REQUESTS, _TOKENS = 16, 32
_TURNS, _CHUNK_TOKENS, _REPLY_TOKENS = 10, 96, 4
_BARE, _EMBEDDED = "bare AsyncLLM", "embedded"
_READS = ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__")

Times = dict[str, list[float]]
Generate = Callable[[list[str]], Awaitable[list[list[int]]]]


def run_embedded(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        times = worker.call("engines.embedded_batches", repeats, seed)
        yield speedup("embedded", "Embedded engine, 16 requests of 32 tokens", times, 0.9)
        times = worker.call("engines.embedded_sampling", min(repeats, 3), seed)
        yield speedup("embedded", "Embedded engine, 64 sampled requests of 32 tokens", times, 1.2)
        reads = worker.call("engines.embedded_reads", seed)
        yield Row("embedded", "Reads from the device in a step of 64 rows", reads, "", None, 2)
        times = worker.call("engines.embedded_turns", repeats, seed)
        yield speedup("embedded", "Embedded engine, first token of turn 10", times, 4)


def run_crowd(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        few, many = worker.call("engines.embedded_crowd", seed)
    name, unit = "Embedded engine, 160 requests at once", "x the time per request"
    figures = {"1x": 1000 * few, "10x": 1000 * many}
    yield Row("crowd", name, many / few / 10, unit, None, TOLERANCE, figures)


def run_vllm(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        times = worker.call("engines.vllm", repeats, seed)
    embedded = {US: times.pop(_EMBEDDED), _BARE: times[_BARE]}
    yield speedup("vllm", "Bridge to vLLM, 16 requests of 32 tokens", times, 0.97)
    yield speedup("vllm", "Embedded engine beside vLLM, 16 requests of 32 tokens", embedded, 0.9)


def embedded_batches(repeats: int, seed: int) -> Times:
    from transformers import AutoTokenizer

    runner, model, bridge = _embedded()
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")

    async def generate(texts: list[str]) -> list[list[int]]:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        return model.generate(**batch, **lengths, do_sample=False)[:, -_TOKENS:].tolist()

    return runner.run(_race({US: _through(bridge), "generate": generate}, repeats, seed))


def embedded_sampling(repeats: int, seed: int) -> Times:
    from transformers import AutoTokenizer

    runner, model, bridge = _embedded()
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    sampling = {"temperature": 0.7, "top_p": 0.9}

    async def generate(texts: list[str]) -> list[list[int]]:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        ids = model.generate(**batch, **lengths, **sampling, do_sample=True, top_k=0)
        return ids[:, -_TOKENS:].tolist()

    contenders = {US: _through(bridge, **sampling), "generate": generate}
    return runner.run(_race(contenders, repeats, seed, 64, is_greedy=False))


def embedded_reads(seed: int) -> int:
    """The most values that the sampler moves to the host in one step, counted as calls."""
    from unittest.mock import patch

    from torch.overrides import TorchFunctionMode

    from promptwire import SamplingParams
    from promptwire.engine_bridge._engines.transformers.scheduling import batch

    counts, sample = [], batch.sample

    class Counting(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            counts[-1] += function.__name__ in _READS
            return function(*args, **kwargs or {})

    def counted(*arguments: Any) -> None:
        counts.append(0)
        with Counting():
            sample(*arguments)

    runner, _, bridge = _embedded()
    params = SamplingParams(temperature=0.7, top_p=0.9, max_tokens=4, ignore_eos=True)
    with patch.object(batch, "sample", counted):
        runner.run(bridge.complete_batch(Corpus([seed, "reads"]).texts(64, 2), params))
    return max(counts)


def embedded_turns(repeats: int, seed: int) -> Times:
    runner, _, bridge = _embedded()
    return runner.run(_tenth_turns(bridge, repeats, seed))


def embedded_crowd(seed: int) -> list[float]:
    runner, _, bridge = _embedded()
    times = []
    for count in (_REQUESTS, 10 * _REQUESTS):
        texts = Corpus([seed, count]).texts(count, 24)
        start = time.perf_counter()
        runner.run(_through(bridge)(texts))
        times.append(time.perf_counter() - start)
    return times


@functools.cache
def _embedded() -> tuple[asyncio.Runner, Any, Any]:
    """A loop, the model, and a warm bridge to it. They last as long as the process."""
    import torch
    from transformers import AutoModelForCausalLM

    from promptwire import AsyncBridge, SamplingParams

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    runner, bridge = asyncio.Runner(), AsyncBridge(model, engine="transformers")
    runner.run(bridge.complete("Warm up", SamplingParams(max_tokens=2)))
    return runner, model, bridge


def vllm(repeats: int, seed: int) -> Times:
    import vllm
    from vllm.sampling_params import RequestOutputKind

    from promptwire import AsyncBridge

    params = vllm.SamplingParams(
        temperature=0, min_tokens=_TOKENS, max_tokens=_TOKENS, output_kind=RequestOutputKind.DELTA
    )

    async def main() -> Times:
        options = {"enforce_eager": True}
        bridge = AsyncBridge(SMOLLM, engine="vllm", dtype="float32", engine_options=options)
        async with bridge:
            # The bridge's own AsyncLLM, so that both run on one engine with the same settings.
            llm = bridge._lifecycle.runner.engine.llm

            async def one(text: str) -> list[int]:
                stream = llm.generate(_salted(text), params, uuid.uuid4().hex)
                return [token async for output in stream for token in output.outputs[0].token_ids]

            async def bare(texts: list[str]) -> list[list[int]]:
                return await asyncio.gather(*map(one, texts))

            async with AsyncBridge(SMOLLM, engine="transformers", dtype="float32") as embedded:
                contenders = {US: _through(bridge), _BARE: bare, _EMBEDDED: _through(embedded)}
                return await _race(contenders, repeats, seed)

    return asyncio.run(main())


def _salted(text: str) -> dict[str, str]:
    """A prompt that the other contender's run has left nothing in the cache for."""
    return {"prompt": text, "cache_salt": uuid.uuid4().hex}


def _through(bridge: Any, temperature: float = 0, top_p: float = 1) -> Generate:
    from promptwire import SamplingParams

    params = SamplingParams(
        temperature=temperature, top_p=top_p, min_tokens=_TOKENS, max_tokens=_TOKENS
    )

    async def one(text: str) -> list[int]:
        stream = bridge.generate(_salted(text), params)
        return [token async for delta in stream for token in delta.token_ids]

    async def generate(texts: list[str]) -> list[list[int]]:
        return await asyncio.gather(*map(one, texts))

    return generate


async def _race(
    contenders: dict[str, Generate],
    repeats: int,
    seed: int,
    count: int = _REQUESTS,
    *,
    is_greedy: bool = True,
) -> Times:
    """The first round is a warm-up."""
    times: Times = {name: [] for name in contenders}
    names = list(contenders)
    for repeat in range(-1, repeats):
        texts = Corpus([seed, repeat]).texts(count, 24)
        names.reverse()
        replies = []
        for name in names:
            start = time.perf_counter()
            replies.append(await contenders[name](texts))
            if repeat >= 0:
                times[name].append(time.perf_counter() - start)
        # Rounding depends on how requests fall into batches, and may flip one near tie.
        differing = sum(len(set(map(tuple, row))) > 1 for row in zip(*replies, strict=True))
        if is_greedy and differing > 1:
            raise BenchmarkError(f"the replies of {names} differ")
    return times


async def _tenth_turns(bridge: Any, repeats: int, seed: int) -> Times:
    from promptwire import SamplingParams

    reply = SamplingParams(temperature=0, max_tokens=_REPLY_TOKENS, ignore_eos=True)
    first = SamplingParams(temperature=0, max_tokens=1)
    times: Times = {US: [], "a fresh request": []}
    texts = Corpus([seed, "turns"]).texts(_TURNS - 1 + repeats, _CHUNK_TOKENS)
    chunks = [bridge.preprocessor.token_ids(text)[:_CHUNK_TOKENS] for text in texts]
    session = bridge.session()
    for chunk in chunks[: _TURNS - 1]:
        await session.complete(chunk, reply)
    for chunk in chunks[_TURNS - 1 :]:
        async with session.fork() as fork:
            start = time.perf_counter()
            ours = await fork.complete(chunk, first)
            times[US].append(time.perf_counter() - start)
        prompt = {"prompt_token_ids": ours.prompt_token_ids, "cache_salt": uuid.uuid4().hex}
        start = time.perf_counter()
        fresh = await bridge.complete(prompt, first)
        times["a fresh request"].append(time.perf_counter() - start)
        if fresh.token_ids != ours.token_ids or fresh.cached_tokens:
            raise BenchmarkError("the fresh request gave another token, or was served from a cache")
    await session.aclose()
    return times
