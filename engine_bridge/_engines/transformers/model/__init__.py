"""The transformers model: loading it, its architecture, weights, adapters and inputs."""

from promptwire.engine_bridge._engines.transformers.model.adapters import Adapters, find_adapter
from promptwire.engine_bridge._engines.transformers.model.borrowed import BorrowedModel
from promptwire.engine_bridge._engines.transformers.model.internals import GenerateLoop
from promptwire.engine_bridge._engines.transformers.model.loading import Options, load_model
from promptwire.engine_bridge._engines.transformers.model.media import PromptMedia
from promptwire.engine_bridge._engines.transformers.model.memory import (
    TooLargeError,
    free_bytes,
    is_out_of_memory,
)
from promptwire.engine_bridge._engines.transformers.model.network import Network
from promptwire.engine_bridge._engines.transformers.model.scoring import (
    score_batch,
    scoring_batches,
)
from promptwire.engine_bridge._engines.transformers.model.weights import (
    ParkedWeights,
    prepare_update,
    why_weights_are_fixed,
)

__all__ = [
    "Adapters",
    "BorrowedModel",
    "GenerateLoop",
    "Network",
    "Options",
    "ParkedWeights",
    "PromptMedia",
    "TooLargeError",
    "find_adapter",
    "free_bytes",
    "is_out_of_memory",
    "load_model",
    "prepare_update",
    "score_batch",
    "scoring_batches",
    "why_weights_are_fixed",
]
