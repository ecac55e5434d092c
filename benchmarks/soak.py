"""Memory over many requests and ended sessions, on the embedded engine with a tiny model."""

import asyncio
from collections.abc import Iterator

from benchmarks.contenders import SMOLLM
from benchmarks.corpus import Corpus
from benchmarks.memory import resident
from benchmarks.rows import Row
from benchmarks.worker import Worker

_AT_ONCE = 50
_READINGS = 4
_LEVEL_MB = 5
# Small enough to fill early on, since a cache that is still filling looks like a leak.
_PREFIX_CACHE_BYTES = 2**21


def run(repeats: int, seed: int) -> Iterator[Row]:
    for kind, count in (("requests", 10_000), ("ended sessions", 1000)):
        with Worker() as worker:
            readings = worker.call("soak.measure", kind, count, seed)
        figures = {f"after {count * i // _READINGS:,}:": mb for i, mb in enumerate(readings, 1)}
        rise = readings[-1] - readings[_READINGS // 2 - 1]
        name = f"Memory over {count:,} {kind}"
        yield Row("soak", name, rise, "MB more in the second half", None, _LEVEL_MB, figures, "MB")


def measure(kind: str, count: int, seed: int) -> list[float]:
    """Resident memory after each quarter of the work."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from promptwire import AsyncBridge, SamplingParams

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = AutoConfig.from_pretrained(SMOLLM, **heads, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype="float32").eval()
    params = SamplingParams(temperature=0, max_tokens=2)
    options = {"prefix_cache_bytes": _PREFIX_CACHE_BYTES}
    bridge = AsyncBridge(model, tokenizer=SMOLLM, engine="transformers", engine_options=options)
    corpus = Corpus(seed)

    async def request() -> None:
        await bridge.complete(corpus.text(24), params)

    async def session() -> None:
        async with bridge.session() as chat:
            for text in corpus.texts(3, 24):
                await chat.complete({"messages": [{"role": "user", "content": text}]}, params)

    async def main() -> list[float]:
        one = request if kind == "requests" else session
        readings = []
        async with bridge:
            for _ in range(_READINGS):
                for _ in range(count // _READINGS // _AT_ONCE):
                    await asyncio.gather(*(one() for _ in range(_AT_ONCE)))
                readings.append(resident())
        return readings

    return asyncio.run(main())
