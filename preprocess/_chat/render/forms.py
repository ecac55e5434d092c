"""The forms in which a template reads content, calls and reasoning, as probes show them.

A probe is a small made-up chat that is rendered to find out how the template behaves.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, cast

from promptwire.preprocess._chat.render.jinja_template import NO_OPTIONS, JinjaTemplate, Options
from promptwire.preprocess._chat.render.messages import (
    SECOND_SENTINEL,
    SENTINEL,
    Message,
    text_part,
)
from promptwire.preprocess._model import normalize_message

_PROBE_TOOL: dict[str, object] = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"value": {"type": "string", "description": "A value."}},
            "required": ["value"],
        },
    },
}
PROBE_OPTIONS = Options(tools=[_PROBE_TOOL])
PROBE_CALL = ("probe0000", "probe")
"""The id and the name of the tool call in a probe."""

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_NAME = re.compile(r"""[.'"](\w{0,20}(?:think|thought|reason|plan)\w{0,20})\b""")


class ContentForms(NamedTuple):
    """The forms of content that a template prints for one role."""

    string: bool
    one_part: bool
    many_parts: bool

    @property
    def is_printed(self) -> bool:
        return self.string or self.one_part


class CallForm(NamedTuple):
    """What a template needs in order to print an assistant's tool calls."""

    null_content: bool = False
    """It prints them only if the content is `None`."""
    text_arguments: bool = False
    """It prints the arguments as they come, so a dict would appear in Python's syntax."""


class TemplateForms:
    """What one template reads. Each probe is rendered once, when its answer is first needed."""

    def __init__(self, jinja: JinjaTemplate) -> None:
        self._jinja = jinja
        self._content: dict[str, ContentForms] = {}

    def content(self, role: str) -> ContentForms:
        if (forms := self._content.get(role)) is None:
            forms = self._probe_content(role)
            # Callers can invent roles, so the cache needs a bound.
            if role in _USUAL_ROLES or len(self._content) < 64:
                self._content[role] = forms
        return forms

    def has_role(self, role: str) -> bool:
        """Whether the template names a role and prints it. Many print any word as a role."""
        source = self._jinja.source
        return (f'"{role}"' in source or f"'{role}'" in source) and self.content(role).is_printed

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether the template raises for an assistant's message that has no key for reasoning."""
        answer: Message = {"role": "assistant", "content": "a"}
        without, with_key = (
            self._jinja.try_render([self._message("user"), message])
            for message in (answer, answer | {"reasoning_content": ""})
        )
        return without is None and with_key is not None

    @cached_property
    def reasoning_keys(self) -> tuple[str, ...]:
        """The keys besides `reasoning_content` under which a message must have its reasoning."""
        named = dict.fromkeys(_REASONING_NAME.findall(self._jinja.source))
        for key in ("reasoning_content", *list(named)[:16]):
            fields = {key: SENTINEL}
            answer = self._render_answer(self._message("assistant", **fields))
            if SENTINEL in answer or SENTINEL in self._render_call(self._call({}, **fields)):
                return (key,)
        # A template may print reasoning only if one of its variables is set.
        return tuple(key for key in ("thinking", "reasoning", "thought") if key in named)

    @cached_property
    def has_thinking_part(self) -> bool:
        """Whether the template takes reasoning as a part of the content, and under no key."""
        answer = self._message("assistant", reasoning_content=SENTINEL)
        if SENTINEL in self._render_answer(answer) or not self.content("assistant").one_part:
            return False
        part = {"type": "thinking", "thinking": SENTINEL, "extra": SECOND_SENTINEL}
        text = self._render_answer(self._message("assistant", content=[part, text_part("a")]))
        return SENTINEL in text and SECOND_SENTINEL not in text

    @cached_property
    def call(self) -> CallForm:
        arguments = {"value": SENTINEL}
        for null_content in (False, True):
            as_dict, as_text = (
                self._render_call(self._call(form), null_content)
                for form in (arguments, json.dumps(arguments))
            )
            is_printed = SENTINEL in as_dict and repr(arguments) not in as_dict
            if is_printed or json.dumps(arguments) in as_text:
                return CallForm(null_content, text_arguments=not is_printed)
        return CallForm()

    @cached_property
    def prints_broken_arguments(self) -> bool:
        """Whether the template prints a call's arguments if they are text that is not JSON."""
        return SENTINEL in self._render_call(self._call(SENTINEL), self.call.null_content)

    def _probe_content(self, role: str) -> ContentForms:
        string = SENTINEL in self._render_content(role, SENTINEL)
        # A template that prints the list itself, and not its text, also prints the extra key.
        one = self._render_content(role, [text_part(SENTINEL) | {"extra": SECOND_SENTINEL}])
        many = self._render_content(role, [text_part(SENTINEL), text_part(SECOND_SENTINEL)])
        one_part = SENTINEL in one and SECOND_SENTINEL not in one
        if not (string or one_part):
            # No form is known to work, so the message goes to the template as it is.
            return ContentForms(False, False, True)
        return ContentForms(string, one_part, one_part and SECOND_SENTINEL in many)

    def _render_content(self, role: str, content: str | list[dict[str, object]]) -> str:
        """The text of the shortest valid chat that has such a message."""
        if role == "user":
            return self._render([{"role": role, "content": content}])
        if role in ("system", "developer"):
            return self._render([{"role": role, "content": content}, self._message("user")])
        if role == "assistant":
            return self._render_answer(self._message(role, content=content))
        result = {"role": role, "content": content, "tool_call_id": PROBE_CALL[0]}
        chat = [self._call({"value": "b"}), cast(Message, result | {"name": PROBE_CALL[1]})]
        return self._render([self._message("user"), *chat], PROBE_OPTIONS)

    def _render_answer(self, answer: Message) -> str:
        return self._render([self._message("user"), answer])

    def _render_call(self, call: Message, null_content: bool = False) -> str:
        chat = [self._message("user"), call | {"content": None} if null_content else call]
        return self._render(chat, PROBE_OPTIONS) or self._render(chat)

    def _render(self, chat: Sequence[Message], options: Options = NO_OPTIONS) -> str:
        return self._jinja.try_render(chat, options) or ""

    def _call(self, arguments: object, **fields: object) -> Message:
        function = {"name": PROBE_CALL[1], "arguments": arguments}
        call = {"id": PROBE_CALL[0], "type": "function", "function": function}
        return self._message("assistant", "", tool_calls=[call], **fields)

    def _message(self, role: str, text: str = "a", /, **fields: object) -> Message:
        if "content" not in fields:
            forms = self.content(role)
            fields["content"] = text if forms.string or not forms.one_part else [text_part(text)]
        if role == "assistant" and self.needs_reasoning:
            fields.setdefault("reasoning_content", "")
        return normalize_message(cast(Message, {"role": role, **fields}))
