"""The types of TGI's JSON responses."""

from typing import Literal, NotRequired, TypeAlias

from typing_extensions import TypedDict

FinishReason: TypeAlias = Literal["length", "eos_token", "stop_sequence"]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class SimpleToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class SequenceDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateResponse(TypedDict):
    """TGI's response to a request that is not streamed."""

    generated_text: str
    details: NotRequired[Details]


class StreamDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    input_length: int
    seed: int | None


class StreamResponse(TypedDict):
    """One event of a stream. Only the last has `generated_text` and, if requested, `details`."""

    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None
