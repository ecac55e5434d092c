"""The work of each input-layer row. Each function makes its input, and returns what is timed."""

import hashlib
import io
import json
import time
from collections.abc import Callable
from typing import Any

from benchmarks.contenders import ids_of, load
from benchmarks.corpus import Corpus

Run = Callable[[], list[Any]]


def short(contender: Any, corpus: Corpus, scale: int) -> Run:
    texts = corpus.texts(2000 * scale, 24)
    return lambda: contender.batch(texts)


def long(contender: Any, corpus: Corpus, scale: int) -> Run:
    texts = corpus.texts(64, 3000 * scale)
    return lambda: contender.batch(texts)


def shared(contender: Any, corpus: Corpus, scale: int) -> Run:
    opening = corpus.text(2000)
    texts = [f"{opening} {question}" for question in corpus.texts(500 * scale, 24)]
    return lambda: contender.batch(texts)


def chat(contender: Any, corpus: Corpus, scale: int) -> Run:
    return _growing_chat(contender, _messages(corpus.text, 50 * scale))


def prose_chat(contender: Any, corpus: Corpus, scale: int) -> Run:
    return _growing_chat(contender, _messages(corpus.passage, 50 * scale))


def _growing_chat(contender: Any, messages: list[dict[str, str]]) -> Run:
    """The result is the last turn's ids, and the length of every turn."""

    def run() -> list[Any]:
        lengths = []
        for count in range(1, len(messages), 2):
            result = contender.chat(messages[:count])
            lengths.append(len(result["prompt_token_ids"] if isinstance(result, dict) else result))
        return [result, lengths]

    return run


def session(contender: Any, corpus: Corpus, scale: int) -> Run:
    """The same chat, by the calls that a bridge's session makes. The replies arrive as ids."""
    from promptwire.inputs._checks.processed import checked_request
    from promptwire.preprocess import pipeline_of
    from promptwire.preprocess._prepare.context import Context, append_reply, extend

    messages = _messages(corpus.text, 50 * scale)
    pipeline, tokenizer = pipeline_of(contender.pre), contender.pre.tokenizer
    replies = tokenizer([reply["content"] + tokenizer.eos_token for reply in messages[1::2]])

    def run() -> list[Any]:
        context, lengths = Context(), []
        for message, reply in zip(messages[::2], replies["input_ids"], strict=True):
            asked, _ = extend(pipeline, context, checked_request({"messages": [message]}))
            lengths.append(len(asked.inputs["prompt_token_ids"]))
            context = append_reply(pipeline, asked, reply)
        return [asked.inputs, lengths]

    return run


def new_photo(contender: Any, corpus: Corpus, scale: int) -> Run:
    image, text = decoded(corpus.photo(scale)), "<image>" + corpus.text(24)
    return lambda: [contender.image(text, image)]


def seen_photo(contender: Any, corpus: Corpus, scale: int) -> Run:
    """The photo comes as a new object, so it must be known by its pixels."""
    photo = corpus.photo(scale)
    contender.image("<image>" + corpus.text(24), decoded(photo))
    image, text = decoded(photo), "<image>" + corpus.text(24)
    return lambda: [contender.image(text, image)]


def huge_text(contender: Any, corpus: Corpus, scale: int) -> Run:
    """A megabyte of text, cut to its last 1,000 tokens."""
    text = corpus.text(200_000 * scale)[: 10**6 * scale]
    return lambda: [contender.pre.preprocess(text, max_length=1000, truncate="left")]


def prepare(workload: str, name: str, model: str, seed: object, scale: int = 1) -> Run:
    return globals()[workload](load(name, model), Corpus(seed), scale)


def measure(workload: str, name: str, model: str, seed: object) -> tuple[float, str]:
    """The seconds that a contender takes, and a hash of its ids."""
    run = prepare(workload, name, model, seed)
    start = time.perf_counter()
    results = run()
    seconds = time.perf_counter() - start
    return seconds, hashlib.sha256(json.dumps([*map(ids_of, results)]).encode()).hexdigest()


def decoded(photo: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(photo)).convert("RGB")


def _messages(text: Callable[[int], str], turns: int) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": text(40)} for role in roles]
