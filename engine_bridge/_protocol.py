"""What an engine is: it takes checked inputs, streams ids, and says what it can do.

Checks, `n`, text, stop strings and sessions are the bridge's work, so an engine has none of them.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import ProcessorInputs, SamplingParams, TokenInputs
from promptwire.inputs._system import Tensor

FinishReason: TypeAlias = Literal["stop", "length", "abort"]
"""Only `session.interrupt()` gives "abort". An engine reports one of the other two."""

LogprobsMode: TypeAlias = Literal["raw", "processed"]

Feature: TypeAlias = Literal[
    "embeds",
    "mixed_embeds",  # ids and embedding rows in one prompt
    "embeds_prompt_logprobs",  # prompt_logprobs for such a prompt
    "encoder_decoder",
    "image",
    "audio",
    "video",
    "token_type_ids",  # in a prompt to generate from
    "cache_salt",
    "cached_tokens",  # reports how much of the prompt its cache held
    "score",  # is a ScoringEngine
    "embed",  # is an EmbeddingEngine
    "pin",  # honours EngineRequest.pin
    "loglikelihood",  # is a LikelihoodEngine
    "update_weights",  # is a WeightsEngine
    "sleep",  # is a SleepingEngine
    "reset_cache",  # is a CachingEngine
]

BRIDGE_PARAMETERS = frozenset(
    {
        "n",
        "max_tokens",
        "stop",
        "stop_token_ids",
        "ignore_eos",
        "include_stop_str_in_output",
        "skip_special_tokens",
        "extra_args",
    }
)
"""The fields of `SamplingParams` that the bridge handles, and that no engine has to declare."""

ENGINE_PARAMETERS = frozenset(SamplingParams.__dataclass_fields__) - BRIDGE_PARAMETERS
"""Every other field, a future one included, is refused unless the engine declares it."""

# Never add to this: an engine that relies on the default knows nothing of a later parameter.
DEFAULT_PARAMETERS = frozenset(
    {
        *(
            "min_tokens",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "logit_bias",
            "bad_words",
        ),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
        *("logprobs", "prompt_logprobs", "structured_outputs", "lora_adapter"),
    }
)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What an engine can do. The bridge refuses anything else before it sends a request."""

    name: str
    """What errors call the engine."""
    features: frozenset[Feature] = frozenset()
    """The kinds of input that it takes, and the optional methods that it has."""
    parameters: frozenset[str] = DEFAULT_PARAMETERS
    """The fields of `SamplingParams` that it applies. The default never grows, so an engine has to
    declare any field that is added later."""
    extra_args: frozenset[str] = frozenset()
    """The keys of `SamplingParams.extra_args` that it applies."""
    max_model_len: int | None = None
    """Its own limit on prompt and reply together, where that may be below the model's."""
    max_logprobs: int | None = None
    """The largest `logprobs` or `prompt_logprobs` that it takes."""
    processes_media: bool = False
    """It works from `mm_data` and the unexpanded ids, so `mm_kwargs` may be left out."""
    logprobs_mode: LogprobsMode = "raw"
    """The distribution that `logprobs` come from: the model's own, or the one that was sampled
    from, after biases, penalties, grammar, temperature and filters. `prompt_logprobs` are always
    raw. A bridge refuses to start on an engine that cannot give the mode that it asked for."""
    refusals: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Why it lacks a feature, a parameter or an extra argument, by name. Errors quote this."""


@dataclass(frozen=True, kw_only=True)
class EngineRequest:
    """One sequence to generate. The engine must not change any part of it."""

    request_id: str
    inputs: ProcessorInputs
    """The whole context, in a session too."""
    params: SamplingParams
    """Resolved by the bridge: `n` is 1, `stop` is empty, and `seed` is this sequence's own, from
    0 to 2**63 - 1. `stop_token_ids` holds every id that ends the reply, the model's end tokens
    among them, so the engine adds none of its own."""
    max_tokens: int
    """`params.max_tokens` as a plain number: at least 1, and it fits in the context."""
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    """`params.bad_words` as id sequences, none of which the reply may complete."""
    index: int = 0
    count: int = 1
    """This is sequence `index` of the `count` that the caller asked for with `n`."""
    session_id: str | None = None
    """The same for every turn of a session, whose context only grows."""
    pin: bool = False
    """Keep this session's KV cache until the session is released."""
    streaming: bool = True
    """If false, nothing is read before the reply ends, so it may come as one output."""


@dataclass(frozen=True, kw_only=True, init=False)
class EngineOutput:
    """What is new since the last output of a request."""

    token_ids: Sequence[int] = ()
    """Sampled ids, the one that ended the reply included."""
    logprobs: Sequence[float] | None = None
    """One for each id, in the engine's `logprobs_mode`, if `params.logprobs` is set."""
    top_logprobs: Sequence[dict[int, float]] | None = None
    """For each id, exactly the `params.logprobs` likeliest ids, if that is above 0."""
    finish_reason: FinishReason | None = None
    """Set on the last output alone."""
    cached_tokens: int | None = None
    """How much of the prompt the cache held. Send it once, and early: a reader may stop."""
    prompt_logprobs: Sequence[float | None] | None = None
    """With the first output, one for each prompt position: `None` for the first, and for an
    embedding row."""
    prompt_top_logprobs: Sequence[dict[int, float] | None] | None = None
    policy_versions: Sequence[str | None] | None = None
    """For each id, the `version` of the weights that sampled it; `None` for the first weights.
    Without this field, the bridge takes the version that is current when the output arrives."""

    def __init__(
        self,
        *,
        token_ids: Sequence[int] = (),
        logprobs: Sequence[float] | None = None,
        top_logprobs: Sequence[dict[int, float]] | None = None,
        finish_reason: FinishReason | None = None,
        cached_tokens: int | None = None,
        prompt_logprobs: Sequence[float | None] | None = None,
        prompt_top_logprobs: Sequence[dict[int, float] | None] | None = None,
        policy_versions: Sequence[str | None] | None = None,
    ) -> None:
        # One is made for each id, and a frozen dataclass's own constructor is much slower.
        fields = {
            "token_ids": token_ids,
            "logprobs": logprobs,
            "top_logprobs": top_logprobs,
            "finish_reason": finish_reason,
            "cached_tokens": cached_tokens,
            "prompt_logprobs": prompt_logprobs,
            "prompt_top_logprobs": prompt_top_logprobs,
            "policy_versions": policy_versions,
        }
        object.__setattr__(self, "__dict__", fields)


@dataclass(frozen=True, kw_only=True)
class Likelihood:
    """How likely the model finds one continuation of a context."""

    logprob: float
    """The sum of the raw logprobs of the continuation's ids."""
    is_greedy: bool
    """Whether greedy decoding would have chosen each of them."""


@runtime_checkable
class Engine(Protocol):
    """A model runner. Every method is called on one event loop, and none may block it.

    An engine object that needs the bridge's tokenizer may also have `use_setup(setup)`, which the
    bridge calls with its `EngineSetup` when it starts.
    """

    @property
    def capabilities(self) -> Capabilities: ...

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Stream one sequence. Closing or cancelling the generator aborts the request.

        A combination that `capabilities` cannot express is refused here, with
        `UnsupportedError`, before anything is sent. A failure is an `EngineError`.
        """
        ...

    async def aclose(self) -> None:
        """Fail the open requests and free everything. A second call does nothing."""
        ...


@runtime_checkable
class ScoringEngine(Protocol):
    """An engine with the `score` feature."""

    async def score(self, pairs: Sequence[TokenInputs]) -> list[float]:
        """One raw logit for each query and document pair."""
        ...


@runtime_checkable
class EmbeddingEngine(Protocol):
    """An engine with the `embed` feature."""

    async def embed(self, token_ids: Sequence[int]) -> Tensor:
        """`(length, hidden size)` rows on the CPU, which as a prompt give the ids' reply."""
        ...


@runtime_checkable
class SessionEngine(Protocol):
    """An engine that keeps something for each session."""

    async def release(self, session_id: str) -> None:
        """Forget a session that has ended. The id may be one that it never saw."""
        ...


@runtime_checkable
class LikelihoodEngine(Protocol):
    """An engine with the `loglikelihood` feature. Others are asked for `prompt_logprobs`."""

    async def loglikelihood(
        self, context: ProcessorInputs, continuations: Sequence[Sequence[int]]
    ) -> list[Likelihood]:
        """Score each continuation, and compute the context once for all of them.

        None is empty. A continuation's last id is only predicted, so with the context it may be
        one longer than the model's limit.
        """
        ...


@runtime_checkable
class WeightsEngine(Protocol):
    """An engine with the `update_weights` feature. The bridge runs one update at a time."""

    async def check_weights(self, weights: Weights) -> None:
        """Refuse wrong names or shapes with `InputError`, and a source that the engine cannot
        load with `UnsupportedError`. This changes nothing."""
        ...

    async def load_weights(self, weights: Weights, version: str) -> None:
        """Pause all work, load the weights, drop every cached state, and continue.

        A paused request continues on the new weights, from a KV cache that is computed again.
        After a failure the engine must sample nothing until a later call succeeds. It may be
        called while the engine sleeps.
        """
        ...


@runtime_checkable
class SleepingEngine(Protocol):
    """An engine with the `sleep` feature. The bridge alternates the two calls."""

    async def sleep(self) -> None:
        """Free the device's memory, and keep the weights elsewhere. No request is running."""
        ...

    async def wake(self) -> None:
        """Get ready for requests again, with the latest weights."""
        ...


@runtime_checkable
class CachingEngine(Protocol):
    """An engine with the `reset_cache` feature."""

    async def reset_cache(self) -> None:
        """Forget every cached prefix and encoder output. No request is running."""
        ...
