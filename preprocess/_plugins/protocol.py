"""The interface that a data plugin implements."""

from typing import Any, Protocol, runtime_checkable

from promptwire.inputs import Prompt


@runtime_checkable
class IOProcessor(Protocol):
    """A plugin that turns the data of one `data_format` into a prompt.

    Several threads may call it at once. Two more methods are optional: what `post_process(result)`
    returns becomes `result.data`, and what `sampling_params(data, params)` returns
    replaces the request's parameters.
    """

    def pre_process(self, data: Any, /) -> Prompt:
        """Make a prompt from the data.

        Args:
            data: A copy of the `DataPrompt`'s data.

        Returns:
            Any prompt except another `DataPrompt`.

        Raises:
            Exception: Any error reaches the caller as an `InputError` that names the plugin,
                except that an `UnsupportedError` keeps its type.
        """
        ...
