"""The JSON that TGI answers with."""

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
    """A whole reply."""

    generated_text: str
    details: NotRequired[Details]


class StreamDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    input_length: int
    seed: int | None


class StreamResponse(TypedDict):
    """One token of a stream. The last one has `generated_text`, and `details` if asked for."""

    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None
