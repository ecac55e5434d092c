"""A chat prompt that has been made ready for its template. Every route renders through it."""

import dataclasses
import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from promptwire.inputs import InputError, Limits
from promptwire.inputs._checks import (
    CheckedChat,
    CheckedTokens,
    CheckedToolChoice,
    check_choice_has_tool,
    tool_names,
)
from promptwire.inputs._values import check_bool, join_path
from promptwire.preprocess._chat.render.chat_template import ChatTemplate
from promptwire.preprocess._chat.render.embedding_parts import check_marks, mark_embeddings
from promptwire.preprocess._chat.render.jinja_template import Options, TemplateError
from promptwire.preprocess._chat.render.left_out import warn_of_left_out
from promptwire.preprocess._chat.render.media_parts import extract_media
from promptwire.preprocess._chat.render.messages import SENTINEL, Message, append_text
from promptwire.preprocess._chat.render.model_templates import ModelTemplates

_PROMPT_KEYS = frozenset({"messages", "tools", "add_generation_prompt"})
_CARRIED_KEYS = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")
# These are arguments of apply_chat_template, which never reach a template.
_CALL_OPTIONS = frozenset(
    {"chat_template", "tokenize", "padding", "truncation", "max_length", "return_tensors"}
    | {"return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """The messages of one chat prompt, and how to render them: a chat, or a session's turn."""

    template: ChatTemplate
    messages: list[Message]
    options: Options
    generate: bool
    """Whether the model replies next."""
    generation: bool
    """Whether the text ends with a generation prompt."""
    continue_final: bool
    """Whether the text stops at the end of the last message's content."""
    tool_choice: CheckedToolChoice
    trusted: bool
    prompt_keys: Mapping[str, object]
    """The media and the cache salt, which go into the token prompt."""
    path: str
    """The path of the messages, for errors."""
    embedding_paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The marks that stand for embeddings in the messages, each with the path of its part."""

    def render(self, history: Sequence[Message] = (), select: Callable[[str], str] = str) -> str:
        """The masked text of `history` and then these messages, or the part that `select` picks."""
        messages, end = [*history, *self.messages], SENTINEL.upper()
        if self.continue_final:
            # The space shows whether the template trims content, which the sentinel would prevent.
            messages[-1] = append_text(messages[-1], f"{end} ")
        if self.trusted:
            text = select(self.template.jinja.render(messages, self.options, self.generation))
        else:
            text = self.template.render_guarded(messages, self.options, self.generation, select)
        check_marks(text, self.embedding_paths)
        self._warn_of_left_out(history, self.template.controls.unmask(text))
        if not self.continue_final:
            return text
        before, found, after = text.rpartition(end)
        if not found:
            raise InputError(
                "the chat template leaves out the last message, so continue_final_message has "
                "nothing to continue"
            )
        return before if after.startswith(" ") else before.rstrip()

    def _warn_of_left_out(self, history: Sequence[Message], text: str) -> None:
        template = self.template

        def render(messages: list[Message]) -> str | None:
            if not self.generate and messages[-1]["role"] == "system":
                # Some templates print a system message only as a part of the next one.
                messages.append(template.adapter.message("user"))
            return template.try_render([*history, *messages], self.options, self.generation)

        warn_of_left_out(self.messages, text, render)
        if not history and "tools" in template.jinja.variables:
            names = tool_names(self.options.tools or ())
            if any(name.isascii() and name not in text for name in names):
                warnings.warn("the chat template leaves out tools", stacklevel=1)

    def prompt(self, ids: list[int]) -> CheckedTokens:
        """The token prompt that has these ids and the chat's media.

        Each part that holds embeddings is one `EMBEDDING_ID`, which the caller expands.
        """
        return cast(CheckedTokens, {"prompt_token_ids": ids, **self.prompt_keys})

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Turns an error that the template raises into an `InputError` that names the messages."""
        try:
            yield
        except TemplateError as error:
            reason = self.template.controls.unmask(str(error))
            raise InputError(f"{self.path}: {reason}") from error.__cause__


def read_chunk(
    templates: ModelTemplates,
    chat: CheckedChat,
    earlier: Options,
    limits: Limits,
    path: str = "",
    generate: bool = True,
) -> Chunk:
    """Choose the template, check the variables, take out the media and adapt the messages.

    Args:
        templates: The model's templates.
        chat: The prompt.
        earlier: The options of a session's earlier turns, which `chat` may override.
        limits: The limits on media.
        path: The path of the prompt, for errors.
        generate: Whether the model replies next. It is the default of `add_generation_prompt`.
    """
    choice = chat.get("tool_choice", "auto")
    # "none" hides the tools, but a session cannot take back those that it has already rendered.
    tools = earlier.tools if choice == "none" else chat.get("tools", earlier.tools)
    check_choice_has_tool(choice, tools, join_path(path, "tool_choice"))
    template = templates.get(has_tools=tools is not None)
    variables = dict(chat.get("chat_template_kwargs", {}))
    where = join_path(path, "chat_template_kwargs")
    flag = variables.pop("continue_final_message", False)
    continue_final = check_bool(flag, f"{where}.continue_final_message")
    if continue_final and chat.get("add_generation_prompt"):
        raise InputError(f"{where}.continue_final_message cannot go with add_generation_prompt")
    generation = chat.get("add_generation_prompt", generate and not continue_final)
    if choice not in ("auto", "none") and not generation:
        raise InputError(
            f"{join_path(path, 'tool_choice')} asks for a call, so the chat must end with a "
            "generation prompt; take out continue_final_message or add_generation_prompt"
        )
    if tools and "tools" in chat and "tools" not in template.jinja.variables:
        warnings.warn("the chat template has no place for tools", stacklevel=1)
    for name in variables:
        _check_variable(name, template.jinja.variables, where)

    messages, media = extract_media(chat, templates.placeholders, path, limits)
    carried = {key: chat.get(key) for key in _CARRIED_KEYS if key in chat}
    messages_path = join_path(path, "messages")
    messages, embedding_paths = mark_embeddings(messages, messages_path)
    return Chunk(
        template=template,
        messages=template.adapter.adapt(messages, messages_path),
        options=Options(tools, {**earlier.variables, **variables}, earlier.now),
        generate=generate,
        generation=generation,
        continue_final=continue_final,
        tool_choice=choice,
        trusted=chat.get("trust_content", False),
        prompt_keys=carried | media,
        path=messages_path,
        embedding_paths=embedding_paths,
    )


def _check_variable(name: str, known: frozenset[str], path: str) -> None:
    """Refuse a misplaced or misspelt variable, and warn of one that the template never reads."""
    if name in _PROMPT_KEYS:
        raise InputError(f"{path}.{name} is a key of the prompt itself; move it there")
    if name in _CALL_OPTIONS:
        raise InputError(f"{path}.{name} is not a variable of a template; take it out")
    if name not in known:
        for near in difflib.get_close_matches(name[:100], known - _PROMPT_KEYS, n=1, cutoff=0.85):
            raise InputError(f"unknown variable {name!r} in {path}; did you mean {near!r}?")
        warnings.warn(f"the chat template does not read {name!r}", stacklevel=1)
