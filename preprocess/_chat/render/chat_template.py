"""A chat template combined with a tokenizer, which renders with untrusted content guarded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from promptwire.preprocess._chat.guard import ChatEncoder, ControlTokens
from promptwire.preprocess._chat.render.adapter import MessageAdapter
from promptwire.preprocess._chat.render.end_tokens import EndTokens
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate, Options, TemplateError
from promptwire.preprocess._chat.render.messages import Message
from promptwire.preprocess._chat.render.tagged_template import TaggedTemplate
from promptwire.preprocess._tokenize import TextTokenizer

_TRUSTED_ROLES = frozenset({"system", "developer", "assistant"})


class ChatTemplate:
    """One template for one tokenizer, with everything that is derived from the two.

    `placeholders` maps the text of each media placeholder to its id.
    """

    def __init__(
        self, source: str, tokenizer: TextTokenizer, placeholders: Mapping[str, int]
    ) -> None:
        self.tokenizer = tokenizer
        self.jinja = JinjaTemplate(source, tokenizer.reference.special_tokens_map)
        self.controls = ControlTokens(tokenizer, source, placeholders)
        self.adapter = MessageAdapter(self.jinja)
        self.encoder = ChatEncoder(tokenizer, self.controls)

    @cached_property
    def end_tokens(self) -> EndTokens:
        return EndTokens(self.jinja, self.adapter, self.controls)

    @cached_property
    def leading_bos(self) -> str:
        """The BOS token if the template starts with it and uses it nowhere else, or else ""."""
        bos = str(self.tokenizer.reference.bos_token or "")
        chat = [self.adapter.message(role) for role in ("user", "assistant", "user")]
        text = self.jinja.try_render(chat, generation=True) or ""
        return bos if text.startswith(bos) and text.count(bos) == 1 else ""

    @cached_property
    def _tagged(self) -> TaggedTemplate:
        return TaggedTemplate(self.jinja, self.controls)

    def render(
        self, messages: Sequence[Message], options: Options, generation: bool = False
    ) -> str:
        """The text of a chat, for comparing and searching. It is not safe to tokenize.

        Some templates raise if content spells a control token. Such a chat is rendered masked.
        """
        try:
            return self.jinja.render(messages, options, generation)
        except TemplateError:
            if self.controls.find(_untrusted_text(messages, options)):
                with suppress(TemplateError):
                    return self._render_masked(messages, options, generation)
            raise

    def try_render(
        self, messages: Sequence[Message], options: Options, generation: bool = False
    ) -> str | None:
        """Like `render`, but never masked, and `None` if the template raises."""
        with suppress(TemplateError):
            return self.controls.unmask(self.render(messages, options, generation))
        return None

    def render_guarded(
        self,
        messages: Sequence[Message],
        options: Options,
        generation: bool,
        select: Callable[[str], str],
    ) -> str:
        """The part of a chat's text that `select` picks, masked so that it is safe to tokenize."""
        controls, untrusted = self.controls, _untrusted_text(messages, options)
        is_safe = not controls.needs_mask(untrusted)
        if not is_safe and self._tagged.applies_to(untrusted, options):
            text, is_safe = self._tagged.render(messages, options, generation)
        else:
            text = self.render(messages, options, generation)
        raw = select(text)
        if is_safe:
            return raw
        masked = select(self._render_masked(messages, options, generation))
        # A template may treat masked content differently, so a harmless chat stays unmasked.
        harmless = not controls.hides_token(masked) and controls.find(masked) == controls.find(raw)
        return raw if harmless else masked

    def _render_masked(
        self, messages: Sequence[Message], options: Options, generation: bool
    ) -> str:
        mask = self.controls.mask
        variables = {
            name: mask(value) if name == "documents" else value
            for name, value in options.variables.items()
        }
        masked = [m if m["role"] in _TRUSTED_ROLES else mask(m) for m in messages]
        options = Options(mask(options.tools), variables, options.now)
        return self.jinja.render(masked, options, generation)


def _untrusted_text(messages: Sequence[Message], options: Options) -> str:
    """All the text that `_render_masked` masks, joined."""
    untrusted = [
        message.get("content") if len(message) == 2 and "content" in message else message
        for message in messages
        if message["role"] not in _TRUSTED_ROLES
    ]
    return _joined_strings([*untrusted, options.tools, options.variables.get("documents")])


def _joined_strings(value: object) -> str:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return "".join([item if type(item) is str else _joined_strings(item) for item in value])
    return value if isinstance(value, str) else ""
