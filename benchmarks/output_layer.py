"""Sampled ids to text, from an engine that costs nothing, beside vLLM's `OutputProcessor`.

Both sides get the same 256 replies of 256 ids of English text, one id for each request at a step.
Each has a task for every request, which reads its whole reply or its stream.
"""

import asyncio
import gc
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.contenders import SMOLLM, US
from benchmarks.corpus import Corpus
from benchmarks.rows import Row, speedup
from benchmarks.worker import BenchmarkError, Worker

_REQUESTS, _TOKENS, _PROMPT_TOKENS = 256, 256, 32
_PEER = "vLLM's OutputProcessor"


class Case(NamedTuple):
    name: str
    target: float
    streams: bool = False
    stop: tuple[str, ...] = ()
    engine_waits: bool = False
    """Our engine sends one output at the end if it is told that nobody streams."""


CASES = (
    Case("256 whole replies, one id a step", 0.5),
    Case("256 whole replies, from an engine that knows nobody streams", 1, engine_waits=True),
    Case("256 streams", 1, streams=True),
    Case("256 streams with a stop string", 1, streams=True, stop=("\nQuestion:",)),
)


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        for i, case in enumerate(CASES):
            times = worker.call("output_layer.measure", i, repeats, seed)
            yield speedup("outputs", case.name, times, case.target)


def measure(
    index: int, repeats: int, seed: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    from promptwire import InputPreprocessor

    case, pre = CASES[index], InputPreprocessor.from_pretrained(SMOLLM)
    contenders = {US: _ours, _PEER: _theirs}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(-1, repeats):
        texts = Corpus([seed, repeat]).texts(_REQUESTS, _PROMPT_TOKENS + _TOKENS)
        rows = [pre.token_ids(text)[: _PROMPT_TOKENS + _TOKENS] for text in texts]
        expected = [pre.decode(row[_PROMPT_TOKENS:]) for row in rows]
        for name in sorted(contenders, reverse=bool(repeat % 2)):
            gc.collect()
            start = clock()
            replies = asyncio.run(contenders[name](pre, case, rows))
            if repeat >= 0:
                times[name].append(clock() - start)
            if replies != expected:
                raise BenchmarkError(
                    f"{case.name}: the texts of {name} differ from the tokenizer's"
                )
    return times


class _FreeEngine:
    def __init__(self, case: Case, rows: list[list[int]]) -> None:
        from promptwire import Capabilities

        self.capabilities = Capabilities(name="free")
        self._case = case
        self._replies = {tuple(row[:_PROMPT_TOKENS]): row[_PROMPT_TOKENS:] for row in rows}

    async def generate(self, request: Any) -> AsyncGenerator[Any, None]:
        from promptwire import EngineOutput

        reply = self._replies[tuple(request.inputs["prompt_token_ids"])]
        if self._case.engine_waits and not request.streaming:
            await asyncio.sleep(0)
            yield EngineOutput(token_ids=reply, finish_reason="length")
            return
        for count, token in enumerate(reply, 1):
            await asyncio.sleep(0)
            yield EngineOutput(
                token_ids=[token], finish_reason="length" if count == _TOKENS else None
            )

    async def aclose(self) -> None:
        pass


async def _ours(pre: Any, case: Case, rows: list[list[int]]) -> list[str]:
    from promptwire import AsyncBridge, SamplingParams

    params = SamplingParams(max_tokens=_TOKENS, stop=case.stop)

    async def read(prompt: list[int]) -> str:
        if case.streams:
            return "".join([delta.text async for delta in bridge.generate(prompt, params)])
        return (await bridge.complete(prompt, params)).text

    async with AsyncBridge(pre, engine=_FreeEngine(case, rows)) as bridge:
        return await asyncio.gather(*(read(row[:_PROMPT_TOKENS]) for row in rows))


async def _theirs(pre: Any, case: Case, rows: list[list[int]]) -> list[str]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
    from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

    kind = RequestOutputKind.DELTA if case.streams else RequestOutputKind.FINAL_ONLY
    params = SamplingParams(max_tokens=_TOKENS, stop=list(case.stop), output_kind=kind)
    processor = OutputProcessor(pre.tokenizer, log_stats=False)

    async def read(queue: Any) -> str:
        texts = []
        while True:
            output = queue.get_nowait() or await queue.get()
            texts.append(output.outputs[0].text)
            if output.finished:
                return "".join(texts)

    readers: list[Awaitable[str]] = []
    for i, row in enumerate(rows):
        request = EngineCoreRequest(
            str(i), row[:_PROMPT_TOKENS], None, params, None, 0.0, None, None, None
        )
        request.external_req_id = str(i)
        queue = RequestOutputCollector(kind, str(i))
        processor.add_request(request, None, queue=queue)
        readers.append(asyncio.create_task(read(queue)))
    for step in range(_PROMPT_TOKENS, _PROMPT_TOKENS + _TOKENS):
        finish = FinishReason.LENGTH if step == _PROMPT_TOKENS + _TOKENS - 1 else None
        outputs = [
            EngineCoreOutput(str(i), [row[step]], finish_reason=finish)
            for i, row in enumerate(rows)
        ]
        processor.process_outputs(outputs)
        await asyncio.sleep(0)
    return await asyncio.gather(*readers)
