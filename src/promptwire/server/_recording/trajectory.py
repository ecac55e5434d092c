"""`Trajectory`: one recorded conversation."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from promptwire.preprocess import TrainingExample


class Trajectory:
    """A recorded conversation, from its first request to a reply that nothing has continued.

    Branches share their first turns, so each of them has those turns' messages and ids.

    Attributes:
        messages: What the client sent and was answered, in normal form: a call's arguments are a
            dict, and a reply has its `reasoning_content` even if the client dropped it.
        tools: The chat's tools, or `None`.
        cache_salt: The requests' salt, or `None`.
    """

    def __init__(
        self,
        messages: Sequence[object],
        tools: object,
        cache_salt: str | None,
        examples: Callable[[], list[TrainingExample]],
    ) -> None:
        copies: Any = deepcopy((list(messages), tools))
        self.messages: list[dict[str, Any]] = copies[0]
        self.tools: list[dict[str, Any]] | None = copies[1]
        self.cache_salt = cache_salt
        self._examples = examples

    def training_examples(self) -> list[TrainingExample]:
        """The ids that the model saw and sampled, as a session's `training_examples` gives them.

        The loss mask is the sampled ids, and `message_index` points into `messages`. With media
        this blocks, to make the tensors.

        Raises:
            InputError: The trajectory has media, and was loaded without a preprocessor.
        """
        return self._examples()

    def __repr__(self) -> str:
        return f"<Trajectory of {len(self.messages)} messages>"
