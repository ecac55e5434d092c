"""The arguments of one call, checked and copied at the moment of the call."""

import functools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import NoReturn, ParamSpec, TypeAlias, TypeVar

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

PromptOrInputs: TypeAlias = Prompt | ProcessorInputs

_P = ParamSpec("_P")
_T = TypeVar("_T")
Awaited: TypeAlias = Coroutine[object, None, _T]


@dataclass(frozen=True)
class Call:
    """A checked copy of the caller's prompt, and how to run it."""

    prompt: CheckedPrompt | ProcessorInputs
    params: SamplingParams
    max_length: int | None
    truncate: Side | None
    path: str
    """What errors call the prompt, such as `prompts[3]`. It is empty for a single prompt."""


@dataclass(frozen=True)
class CallChecker:
    """Checks a bridge's calls against its limits, and fills in its default parameters."""

    limits: Limits
    default_params: SamplingParams

    def check(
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
        own = self.check_params(params)
        return Call(checked_request(prompt, path, self.limits), own, max_length, truncate, path)

    def check_params(self, params: object) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"the parameters must be a SamplingParams, not {describe(params)}")
        return self.default_params if params is None else params

    def check_batch(
        self, prompts: object, params: object, max_length: int | None, truncate: Side | None
    ) -> list[Call]:
        prompts = prompt_list(prompts)
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts, but {len(each)} SamplingParams")
        return [
            self.check(prompt, own, max_length, truncate, f"prompts[{i}]")
            for i, (prompt, own) in enumerate(zip(prompts, each, strict=True))
        ]


def raises_when_awaited(method: Callable[_P, Awaited[_T]]) -> Callable[_P, Awaited[_T]]:
    """Decorates a method that checks its arguments at once and then returns a coroutine.

    An error at the call itself would escape `asyncio.gather(..., return_exceptions=True)`.
    """

    async def fail(error: InputError) -> NoReturn:
        raise error

    @functools.wraps(method)
    def deferring(*arguments: _P.args, **keywords: _P.kwargs) -> Awaited[_T]:
        try:
            return method(*arguments, **keywords)
        except InputError as error:
            return fail(error)

    return deferring
