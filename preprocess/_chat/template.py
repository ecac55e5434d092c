"""One Jinja chat template, rendered as `apply_chat_template` renders it."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from blake3 import blake3
from jinja2 import meta
from transformers.utils import chat_template_utils

from promptwire.inputs import InputError
from promptwire.preprocess._chat.environment import environment
from promptwire.preprocess._chat.locality import is_local

Message: TypeAlias = dict[str, Any]

ANCHOR = f"pw{secrets.token_hex(8)}x"
"""Text that no chat holds. It is put in a message to find that message in a rendering."""

# Newer versions of transformers put messages through these steps before the template sees them.
_PREPARATIONS: list[Callable[[Any], Any]] = [
    getattr(chat_template_utils, name)
    for name in ("_normalize_chat_messages", "_plain_template_data", "_alias_reasoning_fields")
    if hasattr(chat_template_utils, name)
]
_plain_data: Callable[[Any], Any] = getattr(
    chat_template_utils, "_plain_template_data", lambda value: value
)


class TemplateError(InputError):
    """The template raised an error for these messages."""


class Options(NamedTuple):
    """What a template reads besides the messages."""

    tools: list[Message] | None = None
    variables: Mapping[str, Any] = {}
    now: datetime | None = None
    """The time that the template is told, or `None` for the clock's."""


class Template:
    """A compiled template. The messages that it renders have been through `prepared`."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._special_tokens = dict(special_tokens)
        try:
            self._syntax = environment().parse(source)
            self._compiled = environment().from_string(self._syntax)
        except Exception as error:
            raise InputError(f"the chat template is not valid Jinja: {error}") from error
        # Each rendering copies the globals, which is slow for the ChainMap that they come in.
        self._compiled.globals = dict(self._compiled.globals)

    @cached_property
    def digest(self) -> str:
        return blake3(self.source.encode(errors="replace")).hexdigest(16)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads from its caller."""
        return frozenset(meta.find_undeclared_variables(self._syntax))

    @cached_property
    def is_local(self) -> bool:
        return is_local(self._syntax)

    def render(self, messages: Sequence[Message], options: Options, *, generation: bool) -> str:
        """The text of a chat. `generation` asks for the header of the assistant's next turn."""
        context = {
            **self._special_tokens,
            "documents": None,
            "tools": options.tools and _plain_data(options.tools),
            "add_generation_prompt": generation,
        }
        if options.variables:
            context |= _plain_data(options.variables)
        if options.now is not None:
            context["strftime_now"] = options.now.strftime
        try:
            return str(self._compiled.render(context, messages=list(messages)))
        except Exception as error:
            failure = error
        # Some templates take a call's arguments only as a dict, and some only as JSON text.
        for convert in (arguments_as_dict, arguments_as_text):
            converted = [with_arguments(message, convert) for message in messages]
            if converted != list(messages):
                try:
                    return str(self._compiled.render(context, messages=converted))
                except Exception:
                    continue
        raise TemplateError(
            f"the chat template raised {type(failure).__name__}: {failure}"
        ) from failure

    def probe(
        self, messages: Sequence[Message], options: Options, *, generation: bool
    ) -> str | None:
        """As `render`, but `None` for a chat that the template refuses."""
        try:
            return self.render(messages, options, generation=generation)
        except TemplateError:
            return None


def prepared(message: Message) -> Message:
    """A message as this version of transformers hands it to a template."""
    if len(message) == 2 and type(message.get("content")) is str:
        return message
    messages = [message]
    for step in _PREPARATIONS:
        messages = step(messages)
    return messages[0]


def after_anchor(text: str | None) -> str | None:
    """What follows the anchor in a rendering, or `None` if the template left the anchor out."""
    if text is None or (start := text.rfind(ANCHOR)) < 0:
        return None
    return text[start + len(ANCHOR) :]


def with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """The message, with the arguments of each of its tool calls converted."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            call = {**call, "function": {**function, "arguments": convert(function["arguments"])}}
        calls.append(call)
    return {**message, "tool_calls": calls}


def arguments_as_dict(arguments: object) -> object:
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            return arguments
        if isinstance(parsed, dict):
            return parsed
    return arguments


def arguments_as_text(arguments: object) -> object:
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False, skipkeys=True, default=str)
    return arguments
