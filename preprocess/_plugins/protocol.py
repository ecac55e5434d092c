"""What a plugin is."""

from typing import Any, Protocol, runtime_checkable

from promptwire.inputs import Prompt


@runtime_checkable
class IOProcessor(Protocol):
    """Turns the data of one `data_format` into a prompt. Several threads may call it at once.

    It may also have `post_process(result)`, whose value becomes `result.data`, and
    `sampling_params(data, params)`, whose value replaces the request's parameters.
    """

    def pre_process(self, data: Any, /) -> Prompt:
        """Any prompt but another `DataPrompt`. `data` is a copy of the caller's."""
        ...
