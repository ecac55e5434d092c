"""A template together with a tokenizer: all that is known of how one model writes a chat."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from promptwire.inputs import InputError
from promptwire.preprocess._chat.controls import ControlTokens
from promptwire.preprocess._chat.encoding import ChatEncoder
from promptwire.preprocess._chat.endings import Endings
from promptwire.preprocess._chat.shapes import Shapes, anchored
from promptwire.preprocess._chat.template import ANCHOR, Message, Options, Template, TemplateError
from promptwire.preprocess._tokenize import TextTokenizer

_TRUSTED_ROLES = frozenset({"system", "developer", "assistant"})
_OWN_KEYS = frozenset({"messages", "tools", "add_generation_prompt"})
# These are arguments of apply_chat_template, which never reach a template.
_CALL_OPTIONS = frozenset(
    {"chat_template", "tokenize", "padding", "truncation", "max_length", "return_tensors"}
    | {"return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"}
)


class Dialect:
    def __init__(
        self, source: str, tokenizer: TextTokenizer, placeholders: Mapping[str, int]
    ) -> None:
        self.tokenizer = tokenizer
        self.template = Template(source, tokenizer.reference.special_tokens_map)
        self.controls = ControlTokens(tokenizer, source, placeholders)
        self.shapes = Shapes(self.template)
        self.encoder = ChatEncoder(tokenizer, self.controls)

    @cached_property
    def endings(self) -> Endings:
        return Endings(self.template, self.shapes, self.controls)

    @cached_property
    def opening_bos(self) -> str:
        """The BOS token, if the template starts with it and has no other use for it."""
        bos = str(self.tokenizer.reference.bos_token or "")
        chat = [self.shapes.message(role, "a") for role in ("user", "assistant", "user")]
        text = self.template.probe(chat, Options(), generation=True) or ""
        return bos if text.startswith(bos) and text.count(bos) == 1 else ""

    def check_options(self, tools: object, variables: Mapping[str, Any], path: str) -> None:
        """Refuse what is misplaced or misspelt, and warn of what the template never reads."""
        if tools and "tools" not in self.template.variables:
            warnings.warn("the chat template has no place for tools", stacklevel=1)
        for name in variables:
            if name in _OWN_KEYS:
                raise InputError(f"{path}.{name} is a key of the prompt itself; move it there")
            if name in _CALL_OPTIONS:
                raise InputError(f"{path}.{name} is not a variable of a template; take it out")
            if name not in self.template.variables:
                import difflib

                known = self.template.variables - _OWN_KEYS
                for near in difflib.get_close_matches(name[:100], known, n=1, cutoff=0.85):
                    raise InputError(f"unknown variable {name!r} in {path}; did you mean {near!r}?")
                warnings.warn(f"the chat template does not read {name!r}", stacklevel=1)

    def render(self, messages: Sequence[Message], options: Options, *, generation: bool) -> str:
        """The template's own rendering, masked only if it refuses content that spells a token."""
        try:
            return self.template.render(messages, options, generation=generation)
        except TemplateError:
            if self.controls.find(_untrusted_text(messages, options)):
                masked = self.template.probe(*self._mask(messages, options), generation=generation)
                if masked is not None:
                    return masked
            raise

    def probe(
        self, messages: Sequence[Message], options: Options, *, generation: bool
    ) -> str | None:
        """The unmasked text of a chat, or `None` if the template refuses it."""
        try:
            return self.controls.unmask(self.render(messages, options, generation=generation))
        except TemplateError:
            return None

    def write(
        self,
        messages: Sequence[Message],
        options: Options,
        *,
        generation: bool,
        trusted: bool,
        cut: Callable[[str], str] = str,
    ) -> str:
        """The masked text of a chat, or the part of it that `cut` picks."""
        controls = self.controls
        render = self.template.render if trusted else self.render
        raw = cut(render(messages, options, generation=generation))
        if trusted or not controls.needs_mask(_untrusted_text(messages, options)):
            return raw
        masked = cut(self.template.render(*self._mask(messages, options), generation=generation))
        # A template may treat masked content differently, so a clean chat keeps its own rendering.
        is_clean = not controls.hides_token(masked) and controls.find(masked) == controls.find(raw)
        return raw if is_clean else masked

    def write_unfinished(
        self,
        messages: Sequence[Message],
        options: Options,
        *,
        trusted: bool,
        cut: Callable[[str], str] = str,
    ) -> str:
        """As `write`, but the text stops at the end of the last message's content."""
        # The space shows whether the template trims content, which the marker would prevent.
        marker = ANCHOR.upper()
        messages = [*messages[:-1], anchored(messages[-1], f"{marker} ")]
        text = self.write(messages, options, generation=False, trusted=trusted, cut=cut)
        before, found, after = text.rpartition(marker)
        if not found:
            raise InputError(
                "the chat template leaves out the last message, so continue_final_message has "
                "nothing to continue"
            )
        return before if after.startswith(" ") else before.rstrip()

    def _mask(self, messages: Sequence[Message], options: Options) -> tuple[list[Message], Options]:
        mask = self.controls.mask
        variables = {
            name: mask(value) if name == "documents" else value
            for name, value in options.variables.items()
        }
        masked = [m if m["role"] in _TRUSTED_ROLES else mask(m) for m in messages]
        return masked, Options(mask(options.tools), variables, options.now)


def _untrusted_text(messages: Sequence[Message], options: Options) -> str:
    strings: list[str] = []
    for message in messages:
        if message["role"] not in _TRUSTED_ROLES:
            if len(message) == 2 and type(content := message.get("content")) is str:
                strings.append(content)
            else:
                _gather(message, strings)
    _gather(options.tools, strings)
    _gather(options.variables.get("documents"), strings)
    return "".join(strings)


def _gather(value: object, strings: list[str]) -> None:
    if isinstance(value, str):
        strings.append(value)
    elif isinstance(value, list):
        for item in value:
            _gather(item, strings)
    elif isinstance(value, dict):
        _gather([*value, *value.values()], strings)
