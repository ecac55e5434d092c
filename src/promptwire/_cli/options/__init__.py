"""The options that the commands share.

Each decorator adds a group of flags, and passes their values to the command as one object:

    @click.command()
    @model_options
    @sampling_options()
    def command(model: ModelOptions, sampling: SamplingOptions) -> None:
        with model.bridge() as bridge:
            params = sampling.params(bridge.capabilities, model.profile)
"""

from promptwire._cli.options.engine import engine_options
from promptwire._cli.options.model import ModelOptions, model_options, preprocessor_options
from promptwire._cli.options.sampling import SamplingOptions, sampling_options

__all__ = [
    "ModelOptions",
    "SamplingOptions",
    "engine_options",
    "model_options",
    "preprocessor_options",
    "sampling_options",
]
