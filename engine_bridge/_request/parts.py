"""The content, reasoning and tool calls of a chat's deltas."""

from typing import TYPE_CHECKING, Any, TypedDict

from promptwire.preprocess import ParseError

if TYPE_CHECKING:
    from promptwire.preprocess._chat import PromptReplyParser


class PartFields(TypedDict, total=False):
    content: str
    reasoning: str
    tool_calls: tuple[dict[str, Any], ...]
    parse_errors: tuple[ParseError, ...]


class PartsReader:
    """Parses one reply as it streams. The parser gets no id that a stop string may yet remove."""

    def __init__(self, parser: "PromptReplyParser") -> None:
        self._stream = parser.stream()
        self._held_ids: list[int] = []
        self._texts: list[str] = []

    def read(self, ids: list[int], text: str, *, is_held: bool, at_end: bool) -> PartFields:
        """The fields for a delta. `is_held` says that some of the ids' text is held back."""
        self._held_ids += ids
        self._texts.append(text)
        if is_held and not at_end:
            return {}
        ids, self._held_ids = self._held_ids, []
        parts = self._stream.finish(ids, "".join(self._texts)) if at_end else self._stream.add(ids)
        return {
            "content": parts.content,
            "reasoning": parts.reasoning,
            "tool_calls": tuple(map(dict, parts.tool_calls)),
            "parse_errors": self._stream.errors if at_end else (),
        }
