"""Reads the replies of /generate. A logprob entry there is `[logprob, id, text]`."""

import dataclasses
import math
from collections.abc import Sequence

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError, RetryableError
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._protocol import FinishReason
from promptwire.inputs import EngineError, InputError


@dataclasses.dataclass
class Token:
    """An id of a prompt or a reply."""

    id: int
    row: dict[int, float]
    """The logprobs of this id and of the likeliest ones, if they were asked for."""
    weights: str | None
    """The label of the weights that the server had."""


def meta_of(reply: Json, prompt_length: int) -> Json:
    meta = read.required(reply, "meta_info", dict)
    if read.count(meta, "prompt_tokens") != prompt_length:
        raise MalformedReplyError("it is for a prompt of another length than was sent")
    return meta


def finish_reason(reply: Json, client: Client) -> FinishReason | None:
    """Raises if the server gave up on the request, which it reports as a finish reason."""
    reason = read.optional(read.required(reply, "meta_info", dict), "finish_reason", dict)
    if reason is None:
        return None
    if reason.get("type") == "length":
        return "length"
    if reason.get("type") == "stop":
        # We send no stop string. After an invalid id, the server writes an end token in its place.
        if isinstance(matched := reason.get("matched"), str):
            raise EngineError(f"{client.url} ended the reply with {client.sanitize(matched)!r}")
        return "stop"
    message = f"{client.url} gave up on the request ({client.sanitize(str(reason.get('message')))})"
    if (status := reason.get("status_code")) == 400:
        raise InputError(message)
    raise RetryableError(message, "busy" if status in (429, 503) else "failed")


def sampled_tokens(event: Json, part: slice, top: int | None, vocab_size: int) -> list[Token]:
    """A part of an event's ids. `top` is how many of the likeliest ids were asked for."""
    meta = read.required(event, "meta_info", dict)
    ids = [read.token_id(i, vocab_size) for i in read.required(event, "output_ids", list)[part]]
    if top is None or not ids:
        weights = read.optional(meta, "weight_version", str)
        return [Token(token, {}, weights) for token in ids]
    return _with_logprobs(meta, "output", part, ids, top, vocab_size)


def scored_tokens(meta: Json, ids: Sequence[int], top: int, vocab_size: int) -> list[Token]:
    """The last `ids` of a scored prompt. The first entry is for the id before them, and empty."""
    return _with_logprobs(meta, "input", slice(1, None), ids, top, vocab_size)


def _with_logprobs(
    meta: Json, side: str, part: slice, ids: Sequence[int], top: int, vocab_size: int
) -> list[Token]:
    own = read.required(meta, f"{side}_token_logprobs", list)[part]
    tops = read.required(meta, f"{side}_top_logprobs", list)[part] if top else [[]] * len(own)
    chosen = [_entry(entry, vocab_size) for entry in own]
    if [token for token, _ in chosen] != list(ids) or len(tops) != len(ids):
        raise MalformedReplyError("its logprobs are not those of its tokens")
    weights, tokens = read.optional(meta, "weight_version", str), []
    for (token, logprob), entries in zip(chosen, tops, strict=True):
        row = dict(_entry(e, vocab_size) for e in entries) if isinstance(entries, list) else {}
        if len(row) < top:
            raise MalformedReplyError("it has fewer top logprobs than were asked for")
        tokens.append(Token(token, row | {token: logprob}, weights))
    return tokens


def _entry(entry: object, vocab_size: int) -> tuple[int, float]:
    if not isinstance(entry, list) or len(entry) < 2:
        raise MalformedReplyError("a logprob entry is not a logprob and an id")
    # JSON has no -inf, so the server writes null.
    logprob = -math.inf if entry[0] is None else read.logprob(entry[0])
    return read.token_id(entry[1], vocab_size), logprob
