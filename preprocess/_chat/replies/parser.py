"""The parser of the replies to one prompt, whole or streamed."""

from collections.abc import Mapping, Sequence

from promptwire.preprocess._chat.replies.response_template import ReplyParser
from promptwire.preprocess._parsed import ParsedReply, ParseError, ReplyParts
from promptwire.preprocess._tokenize import TextTokenizer


class PromptReplyParser:
    """Parses the replies to one prompt. It is immutable."""

    def __init__(
        self,
        parser: ReplyParser,
        tokenizer: TextTokenizer,
        prompt_ids: Sequence[int],
        tools: Sequence[Mapping[str, object]] | None,
    ) -> None:
        self._parser, self._tokenizer, self._tools = parser, tokenizer, tools
        self._prompt_ids = prompt_ids[-1024:]

    def parse(self, token_ids: Sequence[int], text: str | None = None) -> ParsedReply:
        """The message for a whole reply. `text` is its text, which a stop string may have cut."""
        text = self._tokenizer.decode(token_ids) if text is None else text
        return ParsedReply(dict(self._parser.parse(self._prompt_ids, token_ids, text, self._tools)))

    def stream(self) -> "ReplyStream":
        """Start to parse one reply as its ids arrive."""
        return ReplyStream(self)


class ReplyStream:
    """One reply that is being parsed. `errors` is complete after `finish`."""

    def __init__(self, parser: PromptReplyParser) -> None:
        self._parser = parser
        self._ids: list[int] = []
        self.errors: tuple[ParseError, ...] = ()

    def add(self, token_ids: Sequence[int]) -> ReplyParts:
        """What these ids add to the reply."""
        self._ids += token_ids
        return ReplyParts()

    def finish(self, token_ids: Sequence[int], text: str | None = None) -> ReplyParts:
        """What the last ids add, with all that was held back. `text` is the whole visible text."""
        message = self._parser.parse([*self._ids, *token_ids], text).message
        calls = message.get("tool_calls")
        return ReplyParts(
            str(message["content"]),
            str(message.get("reasoning_content", "")),
            tuple(calls) if isinstance(calls, list) else (),
        )
