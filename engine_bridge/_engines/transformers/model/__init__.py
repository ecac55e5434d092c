"""The transformers model: loading it, its architecture, its adapters and its inputs."""

from promptwire.engine_bridge._engines.transformers.model.adapters import Adapters, find_adapter
from promptwire.engine_bridge._engines.transformers.model.borrowed import BorrowedModel
from promptwire.engine_bridge._engines.transformers.model.internals import GenerateLoop
from promptwire.engine_bridge._engines.transformers.model.loading import Options, load_model
from promptwire.engine_bridge._engines.transformers.model.media import PromptMedia
from promptwire.engine_bridge._engines.transformers.model.network import Network
from promptwire.engine_bridge._engines.transformers.model.scoring import (
    score_batch,
    scoring_batches,
)

__all__ = [
    "Adapters",
    "BorrowedModel",
    "GenerateLoop",
    "Network",
    "Options",
    "PromptMedia",
    "find_adapter",
    "load_model",
    "score_batch",
    "scoring_batches",
]
