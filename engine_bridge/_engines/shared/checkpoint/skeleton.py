"""A model's modules and their shapes, without its weights."""

import copy

import torch
import transformers

from promptwire.inputs import UnsupportedError
from promptwire.preprocess import ModelInfo


def build_skeleton(model: ModelInfo) -> transformers.PreTrainedModel:
    """The model as transformers builds it, on the meta device."""
    config = copy.deepcopy(model.config)
    classes = (getattr(transformers, name, None) for name in config.architectures or ())
    built_in = next(filter(None, classes), None)
    skeleton: transformers.PreTrainedModel
    try:
        with torch.device("meta"):
            if built_in is not None:
                skeleton = built_in(config)
            else:
                skeleton = transformers.AutoModelForCausalLM.from_config(
                    config, trust_remote_code=model.trust_remote_code
                )
    except (ValueError, ImportError) as error:
        raise UnsupportedError(f"transformers cannot build {model.name}: {error}") from error
    return skeleton
