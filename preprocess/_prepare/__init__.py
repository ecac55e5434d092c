"""Checked prompts to processed inputs: one dispatch, and a file for each kind of prompt."""

from promptwire.preprocess._prepare.batch import prepare_batch, prompt_list
from promptwire.preprocess._prepare.context import Context, append_reply, extend, restore
from promptwire.preprocess._prepare.pairs import prepare_pairs
from promptwire.preprocess._prepare.pipeline import Pipeline, Prepared
from promptwire.preprocess._prepare.truncation import Side, budget_for

__all__ = [
    "Context",
    "Pipeline",
    "Prepared",
    "Side",
    "append_reply",
    "budget_for",
    "extend",
    "prepare_batch",
    "prepare_pairs",
    "prompt_list",
    "restore",
]
