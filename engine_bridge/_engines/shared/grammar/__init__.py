"""Tries a grammar in a child process, under limits, before an engine compiles it."""

from promptwire.engine_bridge._engines.shared.grammar.check import check_grammar
from promptwire.engine_bridge._engines.shared.grammar.lark import grammar_error, lark_grammar

__all__ = ["check_grammar", "grammar_error", "lark_grammar"]
