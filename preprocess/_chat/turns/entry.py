"""One message of a session's history."""

from typing import NamedTuple

from promptwire.preprocess._chat.render import Message


class Reply(NamedTuple):
    """An assistant's turn that the session holds as ids, and not as a message."""

    prompt: str = ""
    """The end of the text before it, which may have opened its reasoning."""
    prefill: str = ""
    """Its start, if `continue_final_message` or `tool_choice` gave one."""
    ids: tuple[int, ...] = ()
    continued: Message | None = None
    """The message that `continue_final_message` left open."""
    tool_choice: object = None
    """The `tool_choice` of the chunk before it."""

    @property
    def prefix(self) -> str:
        return self.prompt + self.prefill

    @property
    def is_empty(self) -> bool:
        return not (self.ids or self.prefill)


class Entry(NamedTuple):
    """One message of the history. It holds no media items and no embedding rows."""

    message: Message
    """What the template reads. For a reply it is a dummy: a template may raise on sampled text."""
    given: Message | None = None
    """The caller's message, if that differs from `message`."""
    reply: Reply | None = None
    trusted: bool = False
    options: int = 0
    """The index in `ChatState.all_options` of the options that it was rendered with."""
    parsed: Message | None = None
    """The reply as the template would read it, against which continuations are checked."""
