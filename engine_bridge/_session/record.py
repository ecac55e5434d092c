"""What can be read from a session. The async and the blocking class share it."""

import os
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from promptwire.engine_bridge._request import CallChecker, Runner
from promptwire.engine_bridge._session.examples import conversation, training_examples
from promptwire.engine_bridge._session.file import save_session
from promptwire.engine_bridge._session.options import SessionOptions
from promptwire.engine_bridge._session.transcript import Transcript, Turn
from promptwire.inputs import DecoderOnlyInputs, ids_of, unexpanded_ids_of
from promptwire.inputs._values import checks_keywords, copy_tree
from promptwire.preprocess import TrainingExample
from promptwire.preprocess._prepare import Pipeline


class SessionHost(Protocol):
    """What a session needs of its bridge."""

    checker: CallChecker

    async def start(self) -> Runner: ...

    def pipeline(self) -> Pipeline: ...

    def until_closed(self) -> AbstractAsyncContextManager[None]: ...


@dataclass
class SessionState:
    """A session's bridge and its finished turns. Each new turn replaces the transcript."""

    host: SessionHost
    transcript: Transcript
    options: SessionOptions
    warns_at_start: bool = False
    """It was opened before its bridge had started, so its first turn has to warn of NaN."""


@checks_keywords
class SessionRecord:
    """The finished turns of a session.

    Once old turns were dropped, the lists by position describe the current context alone.
    """

    _state: SessionState

    @property
    def inputs(self) -> DecoderOnlyInputs | None:
        """A copy of the whole context, with its media and embeddings; `None` before any turn."""
        inputs: DecoderOnlyInputs | None = copy_tree(
            self._state.transcript.context.inputs, "session.inputs", self._state.host.checker.limits
        )
        return inputs

    @property
    def token_ids(self) -> list[int]:
        """The id at each position of the context, and -1 for an embedding row."""
        inputs = self._state.transcript.context.inputs
        return [] if inputs is None else list(ids_of(inputs))

    @property
    def sampled_mask(self) -> list[bool]:
        """For each position, whether the model sampled it."""
        return self._state.transcript.sampled_mask()

    @property
    def logprobs(self) -> list[float]:
        """For each position: 0.0 if it was not sampled, and NaN if the engine gave no logprob."""
        return self._state.transcript.logprobs()

    @property
    def policy_versions(self) -> list[str | None]:
        """For each position, the version of the weights that sampled it.

        It is `None` where nothing was sampled, and before any `update_weights`.
        """
        return self._state.transcript.policy_versions()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the whole conversation, with its replies parsed and its dropped turns too."""
        return conversation(self._state.host.pipeline(), self._state.transcript)

    def training_examples(self) -> list[TrainingExample]:
        """An example for each segment, in which the loss mask is the sampled ids.

        Each sampled id is trained on in exactly one of them. `message_index` points into
        `messages`. With media this may block, to make tensors that the engine did not need.
        """
        return list(training_examples(self._state.host.pipeline(), self._state.transcript))

    @property
    def turns(self) -> list[Turn]:
        """The finished turns of every segment, oldest first."""
        return list(self._state.transcript.turns)

    @property
    def template_status(self) -> Literal["matches", "rewrites_history", "differs"]:
        """How the context's text compares with the chat template's rendering of the whole chat.

        It is `"rewrites_history"` if they differ only because the template changes earlier turns,
        which a session never does. A context that is no chat `"differs"`.
        """
        context = self._state.transcript.context
        if context.inputs is None or context.chat is None:
            return "matches" if context.inputs is None else "differs"
        ids = unexpanded_ids_of(context.inputs)
        return self._state.host.pipeline().chat.template_status(context.chat, ids)

    @property
    def matches_template(self) -> bool:
        """Whether `template_status` is `"matches"`."""
        return self.template_status == "matches"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the finished turns to a JSON file, which `load_session` opens on any engine."""
        state = self._state
        save_session(state.transcript, state.options, state.host.pipeline(), path)
