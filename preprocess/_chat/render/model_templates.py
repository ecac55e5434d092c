"""A model's chat templates, and the choice among them."""

from functools import cached_property
from typing import TYPE_CHECKING

from promptwire.inputs import InputError
from promptwire.preprocess._chat.render.chat_template import ChatTemplate
from promptwire.preprocess._tokenize import TextTokenizer

if TYPE_CHECKING:
    from promptwire.preprocess._media import MediaPipeline


class ModelTemplates:
    """A model's chat templates, each compiled at first use.

    `override` is the caller's `chat_template`: a template's source, or the name of one.
    """

    def __init__(
        self,
        name: str,
        tokenizer: TextTokenizer,
        override: str | None,
        media: "MediaPipeline | None",
    ) -> None:
        self.tokenizer = tokenizer
        self.placeholders = {} if media is None else media.placeholders
        self._model_name = name
        self._override = override
        self._processor = None if media is None else media.processor
        of_processor = getattr(self._processor, "chat_template", None)
        self._own = of_processor or getattr(tokenizer.reference, "chat_template", None)
        self._compiled: dict[str, ChatTemplate] = {}

    def get(self, has_tools: bool) -> ChatTemplate:
        """The template for a chat. A model may have a separate one for chats with tools.

        Raises:
            InputError: The model has no such template, or it is not valid Jinja.
        """
        source = self._source(has_tools)
        if source not in self._compiled:
            template = ChatTemplate(source, self.tokenizer, dict(self.placeholders.values()))
            self._compiled.setdefault(source, template)
        return self._compiled[source]

    @cached_property
    def implicit_bos(self) -> list[int]:
        """The BOS id that a processor, unlike a tokenizer, adds to a chat without one, or []."""
        leading = self.tokenizer.leading[:1]
        is_added = self._processor is not None and leading == [
            self.tokenizer.reference.bos_token_id
        ]
        return leading if is_added else []

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids at the start of a chat, with the implicit BOS if they lack it."""
        return self.implicit_bos + ids if self.implicit_bos not in ([], ids[:1]) else ids

    def _source(self, has_tools: bool) -> str:
        own: str | dict[str, str] | None = self._own
        if not isinstance(own, dict):
            if source := self._override or own:
                return source
            raise InputError(
                f"{self._model_name} has no chat template; pass one as chat_template=, or give "
                "the prompt as text"
            )
        name = self._override or ("tool_use" if has_tools and "tool_use" in own else "default")
        if name not in own and self._override is None:
            raise InputError(
                f"{self._model_name} has no default chat template; pass chat_template= with one "
                f"of {', '.join(sorted(own))}"
            )
        return own.get(name, name)
