"""The one class through which the rest of promptwire handles chats."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from promptwire.inputs import InputError, Limits
from promptwire.inputs._checks import CheckedChat, CheckedTokens
from promptwire.preprocess._chat import turns
from promptwire.preprocess._chat.render import Chunk, Message, ModelTemplates, Options, read_chunk
from promptwire.preprocess._chat.replies import PromptReplyParser, ReplyParser
from promptwire.preprocess._chat.turns import ChatState, Entry, TemplateStatus
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from promptwire.preprocess._media import MediaPipeline


class ChatRenderer:
    """Turns one model's checked chats into token ids, and its replies into messages.

    The ids have one placeholder for each media item, which the caller expands. Threads may share
    a renderer. `template` replaces the model's own template, or names one of several.
    """

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: TextTokenizer,
        *,
        template: str | None,
        media: "MediaPipeline | None",
        limits: Limits,
    ) -> None:
        self._model = model
        self._limits = limits
        self._templates = ModelTemplates(model.name, tokenizer, template, media)
        self._parser = ReplyParser(self._templates, model)

    count_droppable_turns = staticmethod(turns.count_droppable_turns)
    drop_oldest_turns = staticmethod(turns.drop_oldest_turns)
    record_reply = staticmethod(ChatState.with_reply_ids)

    def render(self, chat: CheckedChat, path: str = "") -> CheckedTokens:
        """The ids of a whole chat, with the media from its parts."""
        chunk = read_chunk(self._templates, chat, Options(), self._limits, path)
        with chunk.locating_errors():
            text = chunk.render()
        text += self._parser.forced_opening(chunk, text)
        ids = chunk.template.encoder.encode(
            text, trusted=chunk.trusted, cache=True, salt=chat.get("cache_salt")
        )
        return chunk.prompt(self._templates.with_bos(ids))

    def read(self, chat: CheckedChat) -> Chunk:
        """A whole chat, ready to render more than once: the time that it prints is fixed."""
        return read_chunk(self._templates, chat, Options(now=datetime.now()), self._limits)

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids at the start of a chat, with the BOS that a processor adds if they lack it."""
        return self._templates.with_bos(ids)

    def extend(
        self, state: ChatState | None, chat: CheckedChat, *, generate: bool, first: bool
    ) -> tuple[CheckedTokens, ChatState]:
        """The ids that a session appends for new messages, and the chat's state after them.

        Args:
            state: The state so far, or `None` if the session has had no chat.
            chat: Only the new messages.
            generate: Whether the model replies next, which calls for a generation prompt.
            first: Whether the session has no ids yet.

        Raises:
            InputError: The template has no correct continuation for these messages.
        """
        options = Options(now=datetime.now()) if state is None else state.options
        chunk = read_chunk(self._templates, chat, options, self._limits, generate=generate)
        with chunk.locating_errors():
            ids, state = turns.extend_chat(self._templates, self._parser, state, chunk, chat, first)
        return chunk.prompt(ids), state

    def check_can_begin(self, state: ChatState, earlier_ids: Sequence[int]) -> None:
        """Refuse a session's first chat if the ids before it may be a chat themselves."""
        turns.check_chat_can_begin(self._templates.get(state.tools is not None), earlier_ids)

    def template_status(self, state: ChatState, unexpanded_ids: Sequence[int]) -> TemplateStatus:
        """Whether a session's text is the template's rendering, and if it is not, why."""
        eos_ids = self._model.eos_token_ids
        return turns.template_status(self._templates, self._parser, state, unexpanded_ids, eos_ids)

    def reply_message(self, state: ChatState, entry: Entry) -> Message:
        """The assistant's message for an entry of a session's chat that holds a reply."""
        return turns.reply_message(self._parser, state, entry)

    def matches_template(self, state: ChatState, unexpanded_ids: Sequence[int]) -> bool:
        """Whether a session's ids decode to the template's rendering of the whole conversation."""
        eos_ids = self._model.eos_token_ids
        return turns.matches_template(self._templates, self._parser, state, unexpanded_ids, eos_ids)

    def reply_parser(
        self,
        prompt_ids: Sequence[int],
        chat: CheckedChat | None,
        state: ChatState | None,
        *,
        skip_special_tokens: bool = True,
    ) -> PromptReplyParser:
        """The parser of the replies to one prompt. This may block.

        Args:
            prompt_ids: The ids before the reply. Only the last ones are read.
            chat: The prompt. In a session, `state` stands for it.
            state: A session's state just before the reply.
            skip_special_tokens: Whether the text of a reply leaves special tokens out.
        """
        parser, skip = self._parser, skip_special_tokens
        if state is None and chat is not None:
            return parser.for_chat(chat, prompt_ids, skip_special_tokens=skip)
        reply, options = (state.reply, state.options) if state else (None, Options())
        return parser.for_turn(reply, options, prompt_ids, skip_special_tokens=skip)

    def stop_ids(self, has_tools: bool) -> set[int]:
        """The `end_token_ids` that stop a reply. With tools, one may also come before a call."""
        if not has_tools:
            return set(self.end_token_ids)
        template = self._templates.get(has_tools)
        before_call = template.end_tokens.stop_tokens - template.end_tokens.stop_tokens_with_tools
        return set(self.end_token_ids).difference(map(template.controls.ids.get, before_call))

    @cached_property
    def end_token_ids(self) -> tuple[int, ...]:
        """The ids with which the model ends its turn, according to its templates."""
        ids: set[int] = set()
        for has_tools in (False, True):
            with suppress(InputError):
                template = self._templates.get(has_tools)
                ids.update(template.controls.ids[text] for text in template.end_tokens.stop_tokens)
        return tuple(sorted(ids))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids of the control tokens, which untrusted content never produces."""
        try:
            return frozenset(self._templates.get(has_tools=False).controls.texts)
        except InputError:
            return self._templates.tokenizer.special_ids
