"""One model's reply formats, and the parser or the forced call for each of its prompts."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, cast

from promptwire.inputs._checks import CheckedChat
from promptwire.preprocess._chat.render import (
    ChatTemplate,
    Chunk,
    Message,
    ModelTemplates,
    Options,
    text_of,
)
from promptwire.preprocess._chat.replies.derive import derive_format, fingerprint
from promptwire.preprocess._chat.replies.forced_call import call_opening, is_forced
from promptwire.preprocess._chat.replies.format import ReplyFormat
from promptwire.preprocess._chat.replies.parser import PromptReplyParser
from promptwire.preprocess._chat.replies.response_template import with_response_template
from promptwire.preprocess._chat.replies.schema import schemas_of
from promptwire.preprocess._model import ModelInfo, builtin_response_template
from promptwire.preprocess._parsed import ParsedMessage

_CONTEXT_IDS = 64
_MAX_FORMATS = 32


class OpenTurn(Protocol):
    """What a prompt or a session already holds of an assistant's turn."""

    @property
    def prompt(self) -> str:
        """The end of the text before the turn."""

    @property
    def prefill(self) -> str: ...
    @property
    def ids(self) -> Sequence[int]: ...
    @property
    def continued(self) -> Message | None: ...
    @property
    def tool_choice(self) -> object: ...


class _PromptTurn(NamedTuple):
    prompt: str = ""
    prefill: str = ""
    ids: Sequence[int] = ()
    continued: Message | None = None
    tool_choice: object = None


class ReplyParser:
    """Parses one model's replies. Each format is derived when it is first needed."""

    def __init__(self, templates: ModelTemplates, model: ModelInfo) -> None:
        self._templates, self._tokenizer, self._model = templates, templates.tokenizer, model
        self._formats: dict[object, ReplyFormat] = {}
        self._lock = threading.Lock()

    def for_chat(
        self, chat: CheckedChat, prompt_ids: Sequence[int], *, skip_special_tokens: bool
    ) -> PromptReplyParser:
        """The parser of the replies to a whole chat, which was rendered as these ids."""
        variables, choice = dict(chat.get("chat_template_kwargs", {})), chat.get("tool_choice")
        continues = variables.pop("continue_final_message", False)
        options = Options(None if choice == "none" else chat.get("tools"), variables)
        tail = self._tokenizer.decode(prompt_ids[-_CONTEXT_IDS:], skip_special_tokens=False)
        turn, last = _PromptTurn(tail, tool_choice=choice), chat["messages"][-1]
        if choice and is_forced(choice):
            turn = _PromptTurn(prefill=call_opening(self._format(options), choice, options))
        elif continues and last["role"] == "assistant" and not self._format(options).is_plain:
            text = text_of(last)
            turn = _PromptTurn("", text if tail[-1:].isspace() else text.rstrip(), continued=last)
        return self.for_turn(turn, options, prompt_ids, skip_special_tokens=skip_special_tokens)

    def for_turn(
        self,
        turn: OpenTurn | None,
        options: Options,
        prompt_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
    ) -> PromptReplyParser:
        """The parser of the rest of a turn. `prompt_ids` end with the ids that the turn has."""
        turn, reply_format = turn or _PromptTurn(), self._format(options)
        end = max(len(prompt_ids) - len(turn.ids), 0)
        skips = skip_special_tokens and reply_format.is_plain and not reply_format.unknown_call_tag
        reasoning = turn.continued and turn.continued.get("reasoning_content")
        parses_calls, schemas = turn.tool_choice != "none", schemas_of(options.tools)
        # This compiles the rules now, and not on the event loop.
        reply_format.rules_for(calls=parses_calls, has_tools=bool(schemas))
        return PromptReplyParser(
            template=self._template(options),
            format=reply_format,
            schemas=schemas,
            parses_calls=parses_calls,
            skipped_ids=self._tokenizer.special_ids if skips else frozenset(),
            context_ids=tuple(prompt_ids[max(end - _CONTEXT_IDS, 0) : end]),
            in_reasoning=reply_format.opens_reasoning(turn.prompt),
            prefilled_reasoning=str(reasoning or ""),
            prefill=turn.prefill,
            earlier_ids=turn.ids,
        )

    def message(self, turn: OpenTurn, options: Options) -> ParsedMessage:
        """The message for a turn that a session holds."""
        before = (turn.prompt + turn.prefill)[-16:]
        prompt_ids = [*self._tokenizer.encode(before, add_special_tokens=False), *turn.ids]
        return cast(ParsedMessage, self.for_turn(turn, options, prompt_ids).parse(()).message)

    def forced_opening(self, chunk: Chunk, text: str) -> str:
        """The masked text that makes the model write the call that `tool_choice` asks for, or "".

        `text` is the chunk's masked text, which ends with the generation prompt.

        Raises:
            InputError: The template has no known way to force that call.
        """
        if not is_forced(chunk.tool_choice):
            return ""
        return call_opening(
            self._format(chunk.options),
            chunk.tool_choice,
            chunk.options,
            prompt=text,
            path=chunk.path.removesuffix("messages") + "tool_choice",
            mask=chunk.template.controls.mask,
        )

    def _template(self, options: Options) -> ChatTemplate:
        return self._templates.get(has_tools=options.tools is not None)

    def _format(self, options: Options) -> ReplyFormat:
        template, variables = self._template(options), options.variables
        if not variables:
            key: object = template
        elif all(isinstance(value, bool) for value in variables.values()):
            key = (template, *variables.items())
        else:
            # Such variables may differ in each prompt, as a date does, and yet give one format.
            key = (template, fingerprint(template, variables))
        if found := self._formats.get(key):
            return found
        with self._lock:
            if key not in self._formats:
                if len(self._formats) >= _MAX_FORMATS:
                    del self._formats[next(iter(self._formats))]
                self._formats[key] = self._build_format(template, variables)
            return self._formats[key]

    def _build_format(self, template: ChatTemplate, variables: Mapping[str, object]) -> ReplyFormat:
        eos_tokens = filter(None, map(template.controls.texts.get, self._model.eos_token_ids))
        derived = derive_format(
            template, variables, {*template.end_tokens.stop_tokens, *eos_tokens}
        )
        reference = self._tokenizer.reference
        if own := getattr(reference, "response_template", None):
            return with_response_template(derived, own, reference, comes_first=True)
        if not (derived.reasoning and derived.call_rules) and (builtin := self._builtin_template):
            return with_response_template(derived, builtin, reference, comes_first=False)
        return derived

    @cached_property
    def _builtin_template(self) -> Mapping[str, object] | None:
        return builtin_response_template(self._tokenizer.reference, self._model.config)
