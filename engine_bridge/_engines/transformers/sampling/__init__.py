"""Choosing a request's next token from the model's logits."""

from promptwire.engine_bridge._engines.transformers.sampling.beams import BeamSearch
from promptwire.engine_bridge._engines.transformers.sampling.grammar import GrammarCompiler
from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence, sample

__all__ = ["BeamSearch", "GrammarCompiler", "Sequence", "sample"]
