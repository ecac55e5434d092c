"""The arguments of one call, copied at the moment of the call."""

from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from promptwire.inputs import (
    InputError,
    Limits,
    ProcessorInputs,
    Prompt,
    SamplingParams,
    StreamingInput,
)
from promptwire.inputs._checks import CheckedPrompt, checked_request
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import Side, prompt_list

Request: TypeAlias = Prompt | ProcessorInputs
Chunks: TypeAlias = AsyncIterable[StreamingInput] | Iterable[StreamingInput]

_T = TypeVar("_T")


@dataclass(frozen=True)
class Call:
    """A checked prompt that shares nothing with the caller's, and how to run it."""

    prompt: CheckedPrompt | ProcessorInputs
    params: SamplingParams
    max_length: int | None
    truncate: Side | None
    path: str


@dataclass(frozen=True)
class CallReader:
    """Reads a bridge's calls, with its limits and its default parameters."""

    limits: Limits
    default_params: SamplingParams

    def read(
        self,
        prompt: object,
        params: object,
        max_length: int | None,
        truncate: Side | None,
        path: str = "",
    ) -> Call:
        if isinstance(prompt, StreamingInput):
            params = params if prompt.sampling_params is None else prompt.sampling_params
            prompt = prompt.prompt
        if params is None:
            params = self.default_params
        if not isinstance(params, SamplingParams):
            raise InputError(f"the parameters must be a SamplingParams, not {describe(params)}")
        return Call(checked_request(prompt, path, self.limits), params, max_length, truncate, path)

    def read_batch(
        self, prompts: object, params: object, max_length: int | None, truncate: Side | None
    ) -> list[Call]:
        prompts = prompt_list(prompts)
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but {len(each)} SamplingParams")
        return [
            self.read(prompt, own, max_length, truncate, f"prompts[{i}]")
            for i, (prompt, own) in enumerate(zip(prompts, each, strict=True))
        ]


def defer_error(read: Callable[[], _T]) -> Callable[[], _T]:
    """Run `read` now, and keep its value or its `InputError` for when the call is awaited.

    An error at the call itself would escape `asyncio.gather(..., return_exceptions=True)`.
    """
    outcome: _T | InputError
    try:
        outcome = read()
    except InputError as error:
        outcome = error

    def result() -> _T:
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    return result
