"""The options that the commands share.

Each decorator adds a group of flags, and hands the command one object in their place:

    @click.command()
    @model_options
    @sampling_options()
    def command(model: ModelOptions, sampling: SamplingOptions) -> None:
        with model.bridge() as bridge:
            params = sampling.params(bridge.capabilities, model.profile)
"""

from promptwire._cli.model_options import (
    DEFAULT_MODEL,
    ModelOptions,
    model_options,
    preprocessor_options,
)
from promptwire._cli.sampling_options import SamplingOptions, sampling_options

__all__ = [
    "DEFAULT_MODEL",
    "ModelOptions",
    "SamplingOptions",
    "model_options",
    "preprocessor_options",
    "sampling_options",
]
