"""Reads the replies of vLLM's server. Its two routes return logprobs in different shapes."""

import math
from collections.abc import Sequence

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._protocol import EngineOutput, FinishReason

_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "stop", "length": "length"}
_MINUS_INFINITY = -9999.0
"""What the server writes for an id that cannot be sampled."""


def first_choice(reply: Json) -> object:
    if not (choices := read.required(reply, "choices", list)):
        raise MalformedReplyError("it has no choices")
    return choices[0]


def prompt_field(reply: Json, key: str) -> list[object]:
    """A list about the prompt. One route puts it in the reply, and the other in the choice."""
    return read.required(reply if key in reply else first_choice(reply), key, list)


def output_of(choice: object, k: int | None, vocab_size: int) -> EngineOutput:
    """Convert one choice of a reply. `k` is the `logprobs` parameter of the request."""
    ids = read.token_ids(choice, "token_ids", vocab_size)
    finish = _FINISH_REASONS.get(read.optional(choice, "finish_reason", str))
    if k is None:
        return EngineOutput(token_ids=ids, finish_reason=finish)
    rows = logprob_rows(read.required(choice, "logprobs", dict), vocab_size) if ids else []
    return EngineOutput(
        token_ids=ids,
        logprobs=_chosen(rows, ids),
        top_logprobs=[read.likeliest(row, k) for row in rows] if k else None,
        finish_reason=finish,
    )


def prompt_logprobs(
    entries: Sequence[object], prompt: Sequence[int], k: int, vocab_size: int
) -> tuple[list[float | None], list[dict[int, float] | None] | None]:
    """Each prompt id's logprob, and the `k` likeliest ids at its position."""
    rows = [
        {
            read.token_id(token, vocab_size): read.logprob(read.logprob_object(item).get("logprob"))
            for token, item in read.logprob_object(entry).items()
        }
        for entry in entries[1:]
    ]
    top = [None, *(read.likeliest(row, k) for row in rows)] if k else None
    return [None, *_chosen(rows, prompt[1:])], top


def cached_tokens(reply: Json) -> int | None:
    usage = read.optional(reply, "usage", dict) or {}
    details = read.optional(usage, "prompt_tokens_details", dict) or {}
    return None if details.get("cached_tokens") is None else read.count(details, "cached_tokens")


def logprob_rows(logprobs: Json, vocab_size: int) -> list[dict[int, float]]:
    """For each position, the logprobs of the sampled id and of the likeliest ones."""
    if "content" in logprobs:
        rows = [
            read.logprobs_by_id(
                [entry, *(read.optional(entry, "top_logprobs", list) or ())], "token_id", vocab_size
            )
            for entry in read.required(logprobs, "content", list)
        ]
    else:
        rows = [
            {read.token_id(key, vocab_size): read.logprob(value) for key, value in row.items()}
            for row in map(read.logprob_object, read.required(logprobs, "top_logprobs", list))
        ]
    return [
        {token: -math.inf if value == _MINUS_INFINITY else value for token, value in row.items()}
        for row in rows
    ]


def _chosen(rows: Sequence[dict[int, float]], ids: Sequence[int]) -> list[float]:
    try:
        return [row[token] for row, token in zip(rows, ids, strict=True)]
    except (KeyError, ValueError):
        raise MalformedReplyError("its logprobs are not those of its tokens") from None
