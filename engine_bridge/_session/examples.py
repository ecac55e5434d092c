"""A session's whole conversation and its training examples, over all its segments."""

import dataclasses
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from promptwire.engine_bridge._session.transcript import Transcript
from promptwire.preprocess import TrainingExample
from promptwire.preprocess._prepare import Pipeline, messages_of
from promptwire.preprocess._training import context_example


def conversation(pipeline: Pipeline, transcript: Transcript) -> list[dict[str, Any]]:
    return [
        message
        for segment in transcript.segments
        for message in messages_of(pipeline, segment.context)[segment.carried_messages :]
    ]


def training_examples(pipeline: Pipeline, transcript: Transcript) -> Iterator[TrainingExample]:
    """Each example's `message_index` points into `conversation`."""
    earlier: list[tuple[int, object]] = []
    total = 0
    for i, segment in enumerate(transcript.segments if transcript.turns else ()):
        messages = messages_of(pipeline, segment.context)
        roles = [message["role"] for message in messages]
        indexes = _carried_indexes(earlier, roles[: segment.carried_messages])
        indexes += range(total, total + len(messages) - len(indexes))
        total += len(messages) - segment.carried_messages
        earlier = list(zip(indexes, roles, strict=True))
        example = context_example(
            pipeline,
            segment.context,
            transcript.sampled_mask(i),
            transcript.logprobs(i),
            transcript.policy_versions(i),
        )
        whole = [index if index < 0 else indexes[index] for index in example.message_index]
        yield dataclasses.replace(example, message_index=whole)


def _carried_indexes(earlier: list[tuple[int, object]], roles: list[object]) -> list[int]:
    """Where the messages that a segment starts with stand in the conversation.

    They are the last ones of the segment before, after its system messages and, in a long tool
    loop, after the user's message that began it.
    """
    opening = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))
    indexes, position = [], len(earlier)
    for role in reversed(roles[opening:]):
        position = next((i for i in reversed(range(position)) if earlier[i][1] == role), 0)
        indexes.append(earlier[position][0])
    return [index for index, _ in earlier[:opening]] + indexes[::-1]
