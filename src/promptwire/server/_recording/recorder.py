"""Runs each chat as a turn of the session that made its history, and records the turn."""

import dataclasses
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import TypeAlias, cast

from promptwire.engine_bridge import AsyncBridge, AsyncSession, Delta, Result
from promptwire.inputs import (
    ChatPrompt,
    InputError,
    ProcessorInputs,
    SamplingParams,
    UnsupportedError,
    decoder_side,
    ids_of,
    unexpanded_ids_of,
)
from promptwire.inputs._checks import CheckedChat
from promptwire.inputs._system.concurrency import all_or_none, off_loop
from promptwire.inputs._values import check_int
from promptwire.server._openai import OpenAIRequest, chat_message
from promptwire.server._recording.file import RecordFile, turn_line
from promptwire.server._recording.history import History, Message, call_ids, key_after
from promptwire.server._recording.tree import Node, Tree
from promptwire.server._streams import merged

DEFAULT_RECORD_MEMORY = 2**30
# Upper estimates of what a trajectory holds. A test compares them with the memory in use.
_BYTES_PER_TURN = 8192
_BYTES_PER_TOKEN = 80
_BYTES_PER_CHARACTER = 4

Fit: TypeAlias = Callable[[ProcessorInputs], SamplingParams]
"""Gives a request's parameters for a context, or raises if that leaves its reply no room."""


class Recorder:
    """The recorded chats of one server. With a `path`, it writes them there inside `opened`."""

    def __init__(
        self, bridge: AsyncBridge, path: str | os.PathLike[str] | None, max_bytes: int
    ) -> None:
        self.bridge = bridge
        self.tree = Tree(check_int(max_bytes, "record_memory", 1))
        self.file: RecordFile | None = None
        self._path = path

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.file = None if self._path is None else RecordFile(self._path)
        try:
            yield
        finally:
            if self.file is not None:
                self.file.close()

    async def check_model(self) -> None:
        """Raise if the model cannot hold a session."""
        await self.bridge.session().aclose()

    @asynccontextmanager
    async def call(
        self, request: OpenAIRequest, connection: object, fit: Fit
    ) -> AsyncIterator["RecordedCall"]:
        """Match a chat to the turn that it continues, and check it. Run the call in the block."""
        chat = cast(CheckedChat, request.prompts[0])
        history = await off_loop(History, chat, request.params.lora_adapter)
        call = RecordedCall(self, request, history, connection)
        if found := self.tree.match(history, connection):
            parent, session = found
            parent.running += 1
            try:
                is_continued = False
                # The whole history may still render, or fit, where the session refuses to go on.
                with suppress(InputError, UnsupportedError):
                    await call.begin(parent, await off_loop(session.fork, parent.turn_count), fit)
                    is_continued = True
                if is_continued:
                    yield call
                    return
            finally:
                parent.running -= 1
        await call.begin(None, self.bridge.session(), fit)
        yield call


class RecordedCall:
    """One chat request. Each of its `n` replies is a turn on a fork of its own."""

    inputs: ProcessorInputs
    """The whole context that the engine gets."""

    def __init__(
        self, recorder: Recorder, request: OpenAIRequest, history: History, connection: object
    ) -> None:
        self._recorder, self._request = recorder, request
        self._history, self._connection = history, connection

    async def begin(self, parent: Node | None, session: AsyncSession, fit: Fit) -> None:
        """Check the messages after `parent` as the next turn of `session`, which ends with it."""
        self._parent, self._session = parent, session
        self._start = 0 if parent is None else parent.message_count
        new = self._history.messages[self._start :]
        self._chunk = cast(ChatPrompt, {**self._history.chat, "messages": new})
        self.inputs = await session.check(self._chunk, self._request.params.replace(n=1))
        self._params = fit(self.inputs)

    async def complete(self) -> Result:
        sessions = [self._session.fork() for _ in range(self._params.n)]
        results = await all_or_none(self._complete(*item) for item in enumerate(sessions))
        for session, result in zip(sessions, results, strict=True):
            await self._record(session, result.message or {"content": result.text})
        outputs = [dataclasses.replace(r.outputs[0], index=i) for i, r in enumerate(results)]
        return dataclasses.replace(results[0], outputs=outputs)

    async def generate(self) -> AsyncGenerator[Delta, None]:
        streams = [self._generate(index) for index in range(self._params.n)]
        async with aclosing(merged(streams)) as deltas:
            async for index, delta in deltas:
                yield dataclasses.replace(delta, index=index) if index else delta

    async def _complete(self, index: int, session: AsyncSession) -> Result:
        # Nobody says when a conversation has ended, so the engine must keep nothing for it.
        async with session:
            return await session.complete(self._chunk, self._params_of(index))

    async def _generate(self, index: int) -> AsyncGenerator[Delta, None]:
        sent = []
        session, params = self._session.fork(), self._params_of(index)
        async with session, aclosing(session.generate(self._chunk, params)) as deltas:
            async for delta in deltas:
                sent.append(delta)
                if delta.finish_reason is None:
                    yield delta
        # A client that has a reply's last chunk can count on its being recorded.
        await self._record(session, _streamed_message(sent))
        yield sent[-1]

    def _params_of(self, index: int) -> SamplingParams:
        """The parameters of one reply, with the seed that the bridge gives it among `n`."""
        seed = self._params.seed
        return self._params.replace(n=1, seed=None if seed is None else (seed + index) % 2**63)

    async def _record(self, session: AsyncSession, parsed: Message) -> None:
        self._recorder.tree.add(await off_loop(self._write, session, parsed), session)

    def _write(self, session: AsyncSession, parsed: Message) -> Node:
        node, recorder = self._node(session, parsed), self._recorder
        if recorder.file is not None:
            preprocessor, chat = recorder.bridge.preprocessor, self._history.chat
            recorder.file.append(turn_line(node, session, self.inputs, chat, preprocessor))
        return node

    def _node(self, session: AsyncSession, parsed: Message) -> Node:
        history, parent, turns = self._history, self._parent, session.turns
        count, reply = len(history.messages), chat_message(self._request, parsed)
        if history.continues_final:
            # The reply and the message that it continued are one message from now on.
            count, reply = count - 1, chat_message(self._request, session.messages[-1])
        reply_length = turns[-1].end - turns[-1].reply_start
        return Node(
            parent=parent,
            key=key_after(history.keys[count], reply),
            messages=[*history.messages[self._start : count], reply],
            message_count=count + 1,
            turn_count=len(turns),
            unexpanded_length=len(unexpanded_ids_of(decoder_side(self.inputs))) + reply_length,
            size=self._size(len(turns), reply_length, reply),
            tools=None if parent else history.chat.get("tools"),
            cache_salt=history.chat.get("cache_salt"),
            connection=self._connection,
            call_ids=call_ids(reply),
        )

    def _size(self, turn_count: int, reply_length: int, reply: Message) -> int:
        inputs = decoder_side(self.inputs)
        size = _BYTES_PER_TURN * turn_count + _BYTES_PER_TOKEN * (
            len(ids_of(inputs)) + reply_length
        )
        size += _BYTES_PER_CHARACTER * len(json.dumps([self._history.chat, reply]))
        if inputs["type"] == "multimodal":
            from promptwire.preprocess._media.expand import byte_size

            size += byte_size([inputs["mm_data"], inputs.get("mm_kwargs")])
        return size


def _streamed_message(deltas: list[Delta]) -> Message:
    """The message that a client puts together from a stream."""
    parts = {
        "reasoning_content": "".join(delta.reasoning for delta in deltas),
        "tool_calls": [call for delta in deltas for call in delta.tool_calls],
    }
    content = "".join(delta.content for delta in deltas)
    return {"content": content} | {key: value for key, value in parts.items() if value}
