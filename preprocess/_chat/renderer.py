"""The chat side of a preprocessor."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from promptwire.inputs import ChatPrompt, InputError, Limits, TokensPrompt
from promptwire.inputs._values import check_bool, check_name, join_path
from promptwire.preprocess._chat.comparison import matches_template
from promptwire.preprocess._chat.continuation import Chunk, continue_chat, held_back, write_chunk
from promptwire.preprocess._chat.dialect import Dialect
from promptwire.preprocess._chat.parts import take_media
from promptwire.preprocess._chat.replies import ReplyParser
from promptwire.preprocess._chat.shortening import Shortenings
from promptwire.preprocess._chat.state import ChatState, Reply
from promptwire.preprocess._chat.template import Message, Options, TemplateError
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from promptwire.preprocess._media import MediaPipeline

_PROMPT_TAIL_CHARS = 160


class ChatRenderer:
    """Turns checked chats into unexpanded ids. Cheap to build, and thread-safe."""

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: TextTokenizer,
        *,
        template: str | None,
        media: Callable[[], "MediaPipeline | None"],
        limits: Limits,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._template = None if template is None else check_name(template, "chat_template")
        self._media = media
        self._limits = limits
        self._parser = ReplyParser(tokenizer, model.config)
        self._dialects: dict[str, Dialect] = {}

    def render(self, chat: ChatPrompt, path: str = "") -> TokensPrompt:
        """The ids of a whole chat, with the media of its parts."""
        dialect, chunk, media = self._read(chat, Options(), True, path)
        try:
            text = write_chunk(dialect, chunk)
        except TemplateError as error:
            raise _refusal(error, dialect, path) from error.__cause__
        ids = dialect.encoder.encode_whole(text, chat.get("cache_salt"), trusted=chunk.trusted)
        return _prompt(self._with_bos(ids), chat, media)

    def shortenings(self, chat: ChatPrompt) -> Sequence[ChatPrompt]:
        """The chat without its oldest turn, then without two, and so on down to the last turn."""
        return Shortenings(chat)

    def extend(
        self,
        state: ChatState | None,
        chat: ChatPrompt,
        *,
        generate: bool,
        first: bool,
        path: str = "",
    ) -> tuple[TokensPrompt, ChatState]:
        """The ids that a session appends for new messages. `first` says that it is empty so far."""
        earlier = Options(now=datetime.now()) if state is None else state.options
        dialect, chunk, media = self._read(chat, earlier, generate, path)
        if state is not None and state.template != dialect.template.digest:
            raise InputError(
                "this session was begun with another chat template; open the model with that "
                "one, and give any tools with the first turn"
            )
        try:
            if state is None:
                state = ChatState(template=dialect.template.digest, options=earlier, first=first)
                text, history = write_chunk(dialect, chunk), state.messages
            else:
                text, history = continue_chat(dialect, self._parser, state, chunk)
        except TemplateError as error:
            raise _refusal(error, dialect, path) from error.__cause__

        messages = (*history, *chunk.messages)
        held, reply = "", None
        if chunk.unfinished and messages[-1]["role"] == "assistant":
            messages, prefill = messages[:-1], _text_of(messages[-1])
            prompt = dialect.controls.unmask(text).rstrip().removesuffix(prefill.rstrip())
            prefill = dialect.controls.unmask(text)[len(prompt) :]
            reply = Reply(prompt[-_PROMPT_TAIL_CHARS:], prefill)
        elif chunk.unfinished:
            raise InputError(
                f"in a session, {join_path(path, 'messages')} must end with an assistant message for "
                "continue_final_message"
            )
        elif chunk.generation:
            reply = Reply(dialect.controls.unmask(text[-4096:])[-_PROMPT_TAIL_CHARS:])
        elif not generate:
            held = held_back(dialect, messages, chunk.options)
            text, held = (text.removesuffix(held), held) if text.endswith(held) else (text, "")

        if state.messages:
            ids = dialect.encoder.encode_after(state.last_id, text, trusted=chunk.trusted)
        elif first:
            ids = self._with_bos(dialect.encoder.encode(text, trusted=chunk.trusted))
        else:
            text = text.removeprefix(dialect.opening_bos)
            ids = dialect.encoder.encode_after(None, text, trusted=chunk.trusted)
        closed = () if state.reply is None else ((len(state.messages), state.reply),)
        return _prompt(ids, chat, media), ChatState(
            template=state.template,
            options=chunk.options,
            messages=messages,
            replies=state.replies + closed,
            reply=reply,
            held=held,
            last_id=ids[-1] if ids else state.last_id,
            first=state.first,
        )

    def record_reply(self, state: ChatState, token_ids: Sequence[int]) -> ChatState:
        """Note sampled ids. They belong to the assistant's turn until the next message comes."""
        if not token_ids:
            return state
        prompt, prefill, ids = state.reply or Reply()
        reply = Reply(prompt, prefill, (*ids, *token_ids))
        return dataclasses.replace(state, reply=reply, last_id=token_ids[-1])

    def record_raw(self, state: ChatState, token_ids: Sequence[int]) -> ChatState:
        """Note a chunk that is not a chat. It counts as written by the assistant."""
        return self.record_reply(state, token_ids)

    def matches_template(self, state: ChatState, unexpanded_ids: Sequence[int]) -> bool:
        """Whether the ids decode to the template's rendering of the whole conversation."""
        dialect = self._dialect(state.tools)
        if not state.first or state.template != dialect.template.digest:
            return False
        if self._implicit_bos is not None and not dialect.opening_bos:
            skip = list(unexpanded_ids[:1]) == [self._implicit_bos]
            unexpanded_ids = unexpanded_ids[skip:]
        eos = self._model.eos_token_ids
        return matches_template(dialect, self._parser, state, unexpanded_ids, eos)

    def parse_reply(
        self,
        prompt_ids: Sequence[int],
        token_ids: Sequence[int],
        text: str,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Message:
        """The assistant's message, with reasoning and tool calls where transformers reads them."""
        return self._parser.parse(prompt_ids, token_ids, text, cast(list[Message] | None, tools))

    @cached_property
    def end_token_ids(self) -> tuple[int, ...]:
        """The ids with which the model ends its turn, by the template."""
        ids: set[int] = set()
        # A model may have a second template for chats with tools.
        for tools in (None, list[Message]()):
            try:
                dialect = self._dialect(tools)
            except InputError:
                continue
            ids.update(dialect.controls.ids[text] for text in dialect.endings.stops)
        return tuple(sorted(ids))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids that untrusted content cannot give."""
        try:
            return frozenset(self._dialect(None).controls.texts)
        except InputError:
            return self._tokenizer.special_ids

    def _read(
        self, chat: ChatPrompt, earlier: Options, generate: bool, path: str
    ) -> tuple[Dialect, Chunk, dict[str, Any]]:
        tools = cast(list[Message] | None, chat.get("tools"))
        dialect = self._dialect(earlier.tools if tools is None else tools)
        variables = dict(chat.get("chat_template_kwargs") or {})
        generation = chat.get("add_generation_prompt")
        unfinished = False
        if variables or tools:
            where = join_path(path, "chat_template_kwargs")
            flag = variables.pop("continue_final_message", False)
            unfinished = check_bool(flag, f"{where}.continue_final_message")
            if unfinished and generation:
                raise InputError(
                    f"{where}.continue_final_message cannot go with add_generation_prompt"
                )
            dialect.check_options(tools, variables, where)
            earlier = earlier._replace(variables={**earlier.variables, **variables})
        options = earlier if tools is None else earlier._replace(tools=tools)

        messages, media = take_media(chat, self._placeholders, path, self._limits)
        chunk = Chunk(
            messages=dialect.shapes.fit(messages, path),
            options=options,
            generation=generate and not unfinished if generation is None else generation,
            unfinished=unfinished,
            trusted=bool(chat.get("trust_content")),
            path=path,
        )
        return dialect, chunk, media

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self._implicit_bos is not None and ids[:1] != [self._implicit_bos]:
            ids.insert(0, self._implicit_bos)
        return ids

    def _dialect(self, tools: list[Message] | None) -> Dialect:
        source = self._source(tools)
        if (dialect := self._dialects.get(source)) is None:
            dialect = Dialect(source, self._tokenizer, dict(self._placeholders.values()))
            dialect = self._dialects.setdefault(source, dialect)
        return dialect

    def _source(self, tools: list[Message] | None) -> str:
        own, given = self._own_templates, self._template
        if not isinstance(own, dict):
            if source := given or own:
                return source
            raise InputError(
                f"{self._model.name} has no chat template; pass one as chat_template=, or give "
                "the prompt as text"
            )
        name = given or ("tool_use" if tools is not None and "tool_use" in own else "default")
        if name not in own and given is None:
            raise InputError(
                f"{self._model.name} has no default chat template; pass chat_template= with one "
                f"of {', '.join(sorted(own))}"
            )
        return own.get(name, name)

    @cached_property
    def _own_templates(self) -> str | dict[str, str] | None:
        of_processor = getattr(self._processor, "chat_template", None)
        return of_processor or getattr(self._tokenizer.reference, "chat_template", None)

    @cached_property
    def _placeholders(self) -> Mapping[str, tuple[str, int]]:
        media = self._media()
        return {} if media is None else media.placeholders

    @cached_property
    def _processor(self) -> object:
        media = self._media()
        return None if media is None else media.processor

    @cached_property
    def _implicit_bos(self) -> int | None:
        """The BOS that a processor, unlike a tokenizer, adds to a chat that has none."""
        bos = self._tokenizer.reference.bos_token_id
        adds = self._tokenizer.leading[:1] == [bos] and self._processor is not None
        return int(bos) if adds else None


def _prompt(ids: list[int], chat: Mapping[str, Any], media: dict[str, Any]) -> TokensPrompt:
    carried = {key: chat[key] for key in ("cache_salt", "mm_processor_kwargs") if key in chat}
    return cast(TokensPrompt, {"prompt_token_ids": ids, **carried, **media})


def _refusal(error: TemplateError, dialect: Dialect, path: str) -> InputError:
    return InputError(f"{join_path(path, 'messages')}: {dialect.controls.unmask(str(error))}")


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
