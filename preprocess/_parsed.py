"""What parsing a reply gives: a message and its errors, or the parts of a stream."""

import dataclasses
from typing import Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

ErrorKind: TypeAlias = Literal[
    "invalid_arguments", "unclosed_call", "unclosed_reasoning", "unknown_format"
]


class ParsedCall(TypedDict):
    """A tool call in OpenAI's shape. `function` has `name` and `arguments`."""

    id: str
    type: str
    function: dict[str, object]


class ParsedMessage(TypedDict):
    """An assistant's message. A response template may give it further keys."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ParsedCall]]


@dataclasses.dataclass(frozen=True)
class ParseError:
    """A part of a reply that was not understood. It is a record, and is never raised.

    Attributes:
        kind: "invalid_arguments", "unclosed_call", "unclosed_reasoning" or "unknown_format".
        text: That part of the reply. The message has it too.
    """

    kind: ErrorKind
    text: str


@dataclasses.dataclass(frozen=True)
class ParsedReply:
    """A reply as an assistant's message.

    Attributes:
        message: `role` and `content`, and `reasoning_content` and `tool_calls` if there are any.
        errors: What was not understood. It is empty if the whole reply was.
    """

    message: dict[str, object]
    errors: tuple[ParseError, ...] = ()


class ReplyParts(NamedTuple):
    """What some ids add to a streamed reply. A call comes whole, once it has closed."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, object], ...] = ()
