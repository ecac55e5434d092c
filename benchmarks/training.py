"""What a training example costs beside `preprocess`, and how that grows with the turns."""

import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks.corpus import Corpus
from benchmarks.growth import TOLERANCE, _long_context_folder
from benchmarks.rows import Row
from benchmarks.worker import Worker

_TARGET = 3
_TURNS = (2, 20, 200)
_WORDS_PER_MESSAGE = 60


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        results = worker.call("training.measure", seed, repeats)
    for turns, figures in zip(_TURNS, results, strict=True):
        name, ratio = f"A new chat of {turns} turns", figures["example"] / figures["preprocess"]
        yield Row("training", name, ratio, "x preprocess", None, _TARGET, figures, "microseconds")
    small, large = (figures["example"] for figures in results[-2:])
    growth = large / small / (_TURNS[-1] / _TURNS[-2])
    name, label = f"From {_TURNS[-2]} turns to {_TURNS[-1]}", "x the time per turn"
    yield Row("training", name, growth, label, None, TOLERANCE)


def measure(seed: int, repeats: int) -> list[dict[str, float]]:
    """For each number of turns, the median CPU microseconds of both calls on chats not seen yet."""
    from promptwire import ChatPrompt, InputPreprocessor

    pre = InputPreprocessor.from_pretrained(_long_context_folder().name)
    corpus = Corpus(seed)

    def microseconds(call: Callable[[ChatPrompt], object], turns: int) -> float:
        chat: ChatPrompt = {
            "messages": [
                {"role": role, "content": corpus.text(_WORDS_PER_MESSAGE)}
                for _ in range(turns)
                for role in ("user", "assistant")
            ],
            "add_generation_prompt": False,
        }
        start = time.process_time()
        call(chat)
        return 1e6 * (time.process_time() - start)

    results = []
    for turns in _TURNS:
        # The calls take turns, so that a slow minute hits both. The first pair only warms up.
        _, *pairs = [
            (microseconds(pre.preprocess, turns), microseconds(pre.training_example, turns))
            for _ in range(5 * repeats + 1)
        ]
        plain, example = map(statistics.median, zip(*pairs, strict=True))
        results.append({"preprocess": plain, "example": example})
    return results
