"""Choosing a request's next token from the model's logits."""

from promptwire.engine_bridge._engines.transformers.sampling.beams import BeamSearch
from promptwire.engine_bridge._engines.transformers.sampling.grammar import Grammar, GrammarCompiler
from promptwire.engine_bridge._engines.transformers.sampling.sampler import sample
from promptwire.engine_bridge._engines.transformers.sampling.sequence import Sequence

__all__ = ["BeamSearch", "Grammar", "GrammarCompiler", "Sequence", "sample"]
