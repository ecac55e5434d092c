"""What a bridge gives back."""

from dataclasses import dataclass
from typing import Any

from promptwire.engine_bridge._protocol import FinishReason
from promptwire.preprocess import ParseError


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in a stream. A turn's last delta for each `index` has its `finish_reason`."""

    text: str
    token_ids: list[int]
    turn: int = 0
    index: int = 0
    """Which of the `n` outputs this belongs to."""
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop id that ended the reply; `None` for the model's end token."""
    cached_tokens: int | None = None
    """This field and the next two are each on one delta of an output at most."""
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    policy_versions: list[str | None] | None = None
    """For each id, the version of the weights that sampled it; `None` before any update."""
    content: str = ""
    """For a chat, what is new of the message's content. The next two are the same for its
    `reasoning_content` and `tool_calls`. What may be the start of a marker is held back."""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """Each call comes whole, once it has closed."""
    parse_errors: tuple[ParseError, ...] = ()
    """On a chat's last delta, what could not be parsed."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """One whole reply."""

    text: str
    """Without the end token or the stop string."""
    token_ids: list[int]
    """Every sampled id, the end token included."""
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    index: int = 0
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    message: dict[str, Any] | None = None
    """For a chat, the assistant's message, with reasoning and tool calls where they are parsed."""
    parse_errors: tuple[ParseError, ...] = ()
    """The parts of a chat's reply that could not be parsed. They stay in the message's content."""
    policy_versions: list[str | None] | None = None
    """For each id, the version of the weights that sampled it; `None` before any update."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """The replies to one prompt. `text` and the other properties are the first reply's."""

    prompt_token_ids: list[int]
    """What the model saw: a session's whole context, or an encoder-decoder model's encoder ids."""
    outputs: list[Output]
    cached_tokens: int = 0
    truncated_tokens: int = 0
    decoder_prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None
    """For each id that generation continued; `None` for the first, and for an embedding row."""
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    data: Any = None
    """For a `DataPrompt`, what its plugin made of this result."""

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[float] | None:
        return self.outputs[0].logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self.outputs[0].top_logprobs

    @property
    def finish_reason(self) -> FinishReason:
        return self.outputs[0].finish_reason

    @property
    def stop_reason(self) -> str | int | None:
        return self.outputs[0].stop_reason

    @property
    def message(self) -> dict[str, Any] | None:
        return self.outputs[0].message

    @property
    def parse_errors(self) -> tuple[ParseError, ...]:
        return self.outputs[0].parse_errors

    @property
    def policy_versions(self) -> list[str | None] | None:
        return self.outputs[0].policy_versions
