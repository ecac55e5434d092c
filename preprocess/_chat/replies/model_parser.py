"""One model's reply formats, and the parser or the forced call for each of its prompts."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, cast

from promptwire.inputs import InputError
from promptwire.inputs._checks import CheckedChat, CheckedToolChoice
from promptwire.preprocess._chat.render import (
    ChatTemplate,
    Chunk,
    Message,
    ModelTemplates,
    Options,
    text_of,
)
from promptwire.preprocess._chat.replies.derive import ID, NAME, derive_format, fingerprint
from promptwire.preprocess._chat.replies.format import CallStart, ReplyFormat
from promptwire.preprocess._chat.replies.parser import PromptReplyParser
from promptwire.preprocess._chat.replies.response_template import with_response_template
from promptwire.preprocess._chat.replies.schema import schemas_of
from promptwire.preprocess._model import ModelInfo, builtin_response_template
from promptwire.preprocess._parsed import ParsedMessage

_CONTEXT_IDS = 64
_MAX_FORMATS = 32
_FORCED_CALL_ID = "call00000"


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
        if choice and _is_forced(choice):
            start = self._call_start(options, "tool_choice")
            turn = _PromptTurn(prefill=_fill(start.plain, start, choice, options, "tool_choice"))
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
        return PromptReplyParser(
            template=self._template(options),
            format=reply_format,
            schemas=schemas_of(options.tools),
            parses_calls=turn.tool_choice != "none",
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
        if not _is_forced(chunk.tool_choice):
            return ""
        path, options = chunk.path.removesuffix("messages") + "tool_choice", chunk.options
        start = self._call_start(options, path)
        is_open = self._format(options).opens_reasoning(text)
        opening = start.after_reasoning if is_open else start.plain
        mask = chunk.template.controls.mask
        return _fill(opening, start, chunk.tool_choice, options, path, mask)

    def _call_start(self, options: Options, path: str) -> CallStart:
        if start := self._format(options).call_start:
            return start
        raise InputError(
            f"{path} asks for a call, but the chat template shows no format for calls that name "
            'their tool; use "auto", or structured outputs'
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


def _is_forced(choice: CheckedToolChoice) -> bool:
    return choice not in ("auto", "none")


def _fill(
    opening: str,
    start: CallStart,
    choice: CheckedToolChoice,
    options: Options,
    path: str,
    mask: Callable[[str], str] = str,
) -> str:
    """An opening up to the tool's name, or with the name if the choice gives it."""
    names = (
        list(schemas_of(options.tools)) if isinstance(choice, str) else [choice["function"]["name"]]
    )
    before, _, after = opening.partition(NAME)
    text = before.replace(ID, _FORCED_CALL_ID)
    if not isinstance(choice, str) or not start.forces_call:
        if len(names) != 1:
            raise InputError(
                f'{path} is "required", but in this chat template a call starts with its tool\'s '
                "name, so only a named function can be forced; name one"
            )
        text += (NAME + after.partition(ID)[0]).replace(NAME, mask(names[0]))
    # Most tokenizers join a space to the word after it, which the model is to choose.
    return text.rstrip(" ")
