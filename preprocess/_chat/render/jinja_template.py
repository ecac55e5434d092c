"""A compiled Jinja chat template, rendered in the same sandbox as by `apply_chat_template`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from blake3 import blake3
from jinja2 import meta, nodes

from promptwire.inputs import InputError, UnsupportedError
from promptwire.preprocess._chat.render.independence import renders_messages_independently
from promptwire.preprocess._chat.render.messages import (
    Message,
    arguments_as_dict,
    arguments_as_text,
    with_arguments,
)
from promptwire.preprocess._chat.render.sandbox import (
    RenderLimitError,
    compile_with_limits,
    environment,
    render_with_limits,
)
from promptwire.preprocess._model import plain_template_data


class TemplateError(InputError):
    """The template raised an error for these messages."""


class Options(NamedTuple):
    """What a template reads besides the messages."""

    tools: list[dict[str, object]] | None = None
    variables: Mapping[str, object] = {}
    now: datetime | None = None
    """The time that `strftime_now` gives the template, or `None` for the current time."""


NO_OPTIONS = Options()


class JinjaTemplate:
    """A compiled template, with no guard. Messages must have been through `MessageAdapter`.

    `syntax` is compiled in place of the source, if it is given.
    """

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, object],
        syntax: nodes.Template | None = None,
    ) -> None:
        self.source = source
        self.special_tokens = dict(special_tokens)
        try:
            self._syntax = syntax or self.parse()
            self._compiled = compile_with_limits(self._syntax)
        except UnsupportedError:
            raise
        except Exception as error:
            raise InputError(f"the chat template is not valid Jinja: {error}") from error

    @cached_property
    def digest(self) -> str:
        """A hash of the source, by which a saved session recognises its template."""
        return blake3(self.source.encode(errors="replace")).hexdigest(16)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads from its caller."""
        return frozenset(meta.find_undeclared_variables(self._syntax))

    @cached_property
    def has_independent_messages(self) -> bool:
        """Whether the middle of a chat can be left out without changing the text of the rest."""
        return renders_messages_independently(self.parse())

    def parse(self) -> nodes.Template:
        """A new syntax tree of the source. Compiling changes a tree, so none is shared."""
        return environment().parse(self.source)

    def render(
        self, messages: Sequence[Message], options: Options, generation: bool = False
    ) -> str:
        """The text of a chat, with a generation prompt if `generation` is true.

        Raises:
            TemplateError: The template raised, with each form of the tool calls' arguments.
            RenderLimitError: The template loops or prints without end.
        """
        context = {
            **self.special_tokens,
            "documents": None,
            "tools": options.tools and plain_template_data(options.tools),
            "add_generation_prompt": generation,
        }
        if options.variables:
            context |= plain_template_data(options.variables)
        if options.now is not None:
            context["strftime_now"] = options.now.strftime
        try:
            return render_with_limits(self._compiled, context | {"messages": list(messages)})
        except RenderLimitError:
            raise
        except Exception as error:
            # Some templates take a call's arguments only as a dict, and some only as JSON text.
            for convert in (arguments_as_dict, arguments_as_text):
                converted = [with_arguments(message, convert) for message in messages]
                if converted != list(messages):
                    with suppress(Exception):
                        return render_with_limits(self._compiled, context | {"messages": converted})
            reason = f"the chat template raised {type(error).__name__}: {error}"
            raise TemplateError(reason) from error

    def try_render(
        self, messages: Sequence[Message], options: Options = NO_OPTIONS, generation: bool = False
    ) -> str | None:
        """Like `render`, but `None` if the template raises."""
        with suppress(TemplateError):
            return self.render(messages, options, generation)
        return None
