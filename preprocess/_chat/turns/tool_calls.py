"""Pairs tool results with the calls of the reply before them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render import SENTINEL, Message, text_of

_UNKNOWN_ID = SENTINEL[2:11]
_UNKNOWN_NAME = f"tool_{_UNKNOWN_ID}"


class Call(NamedTuple):
    id: str
    name: str


def answered_calls(reply: Message, messages: Sequence[Message]) -> list[Call]:
    """A reply's calls in its own order, under the ids that the leading tool messages give them.

    If the reply has no call that could be parsed, there is one for each result.
    """
    results = [
        Call(str(message.get("tool_call_id") or ""), str(message.get("name") or ""))
        for message in itertools.takewhile(lambda message: message["role"] == "tool", messages)
    ]
    calls = _calls_of(reply)
    if not calls:
        # The order of calls in an unknown format shows in where the reply names them.
        text = f"{reply.get('reasoning_content', '')}{text_of(reply)}"
        results.sort(
            key=lambda result: text.find(
                result.id if result.id and result.id in text else result.name
            )
        )
    own_ids, result_ids = {call.id for call in calls}, {result.id for result in results}
    waiting = [i for i, call in enumerate(calls) if call.id not in result_ids]
    is_one_tool = len({call.name for call in calls}) == 1
    for result in (result for result in results if result.id not in own_ids):
        if not waiting:
            calls.append(Call(result.id or _UNKNOWN_ID, result.name or _UNKNOWN_NAME))
            continue
        index = next((i for i in waiting if calls[i].name == result.name), waiting[0])
        waiting.remove(index)
        # Results may come in any order, so without a name only an id tells which tool gave one.
        name = result.name or (calls[index].name if is_one_tool else _UNKNOWN_NAME)
        calls[index] = Call(result.id or calls[index].id, name)
    if len(calls) == len(results) == 1 and not results[0].id:
        # A template that pairs results with calls by id can pair these only if neither has one.
        return [Call("", calls[0].name)]
    return calls or [Call(_UNKNOWN_ID, _UNKNOWN_NAME)]


def check_calls_are_known(text: str, path: str) -> None:
    """Refuse a text in which the template printed an id or a name that `answered_calls` made up."""
    for unknown, key in ((_UNKNOWN_NAME, "name"), (_UNKNOWN_ID, "tool_call_id")):
        if unknown in text:
            raise InputError(
                f"the chat template prints the {key} of each tool result, and the reply does not "
                f"tell it; give {key!r} in each tool message of {path}"
            )


def with_ids_of(dummy: Message, reply: Message) -> Message:
    """A parsed reply with its dummy message's call ids, which are those that its results use."""
    calls, answered = reply.get("tool_calls", []), dummy.get("tool_calls", [])
    if not calls or len(calls) > len(answered):
        return reply
    kept = [None, _UNKNOWN_ID, *(call["id"] for call in calls)]
    renamed = [
        call if other.get("id") in kept else call | {"id": other["id"]}
        for call, other in zip(calls, answered, strict=False)
    ]
    return {**reply, "tool_calls": renamed}


def with_arguments_of(reply: Message, dummy: Message) -> Message:
    """A parsed reply whose calls keep only their arguments. Ids and names are the dummy's."""
    calls = [
        other | {"function": function | {"arguments": parsed["arguments"]}}
        for call, other in zip(reply["tool_calls"], dummy["tool_calls"], strict=True)
        if isinstance(parsed := call["function"], dict)
        and isinstance(function := other["function"], dict)
    ]
    return {**reply, "tool_calls": calls}


def _calls_of(reply: Message) -> list[Call]:
    return [
        Call(str(call.get("id", "")), str(function["name"]))
        for call in reply.get("tool_calls", [])
        if isinstance(function := call["function"], dict)
    ]
