"""The two calls that generate nothing: a cross encoder's scores, and input embeddings."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, cast

from promptwire.engine_bridge._bridge.lifecycle import Launcher
from promptwire.engine_bridge._protocol import EmbeddingEngine, ScoringEngine
from promptwire.engine_bridge._request import require
from promptwire.inputs import InputError, Limits, UnsupportedError
from promptwire.inputs._system import Tensor
from promptwire.inputs._values import check_ids, check_text, check_vocabulary, describe
from promptwire.preprocess._prepare import Side


class Pairs(NamedTuple):
    query: str
    documents: list[str]
    max_length: int | None
    truncate: Side | None


def read_pairs(
    query: str, documents: Iterable[str], max_length: int | None, truncate: Side | None
) -> Pairs:
    if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
        raise InputError(f"documents must be a list of strings, not {describe(documents)}")
    return Pairs(query, list(documents), max_length, truncate)


async def score(launcher: Launcher, read: Callable[[], Pairs]) -> list[float]:
    query, documents, max_length, truncate = read()
    runtime = await launcher.runtime()
    model = runtime.pipeline.model
    if model.task != "score":
        raise UnsupportedError(
            f"{model.name or 'this model'} is no cross encoder, so it cannot score"
        )
    require(runtime.capabilities, "score")
    pairs = await asyncio.to_thread(
        launcher.preprocessor().preprocess_pairs,
        query,
        documents,
        max_length=max_length,
        truncate=truncate,
    )
    return await runtime.ask(cast(ScoringEngine, runtime.engine).score, pairs) if pairs else []


def read_embed(ids_or_text: object, limits: Limits) -> str | list[int]:
    if isinstance(ids_or_text, str):
        return check_text(ids_or_text, "the text to embed", limits)
    return check_ids(ids_or_text, "ids", limits)


async def embed(launcher: Launcher, read: Callable[[], str | list[int]]) -> Tensor:
    given = read()
    runtime = await launcher.runtime()
    require(runtime.capabilities, "embed")
    ids = given
    if isinstance(ids, str):
        ids = await asyncio.to_thread(launcher.preprocessor().token_ids, ids)
    if not ids:
        raise InputError("ids is empty; there is nothing to embed")
    check_vocabulary(ids, "ids", runtime.pipeline.model.vocab_size)
    return await runtime.ask(cast(EmbeddingEngine, runtime.engine).embed, ids)
