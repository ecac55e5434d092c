"""Turns checked prompts into model inputs.

`pipeline.py` has the dispatch. It calls one file for each kind of prompt, and those use the model's
parts in `parts.py`. `context.py` appends to a session through the same dispatch.
"""

from promptwire.preprocess._prepare.batch import prepare_batch, prompt_list
from promptwire.preprocess._prepare.context import (
    Context,
    append_reply,
    extend,
    open_reply,
    restore,
)
from promptwire.preprocess._prepare.cross_encoder import prepare_pairs
from promptwire.preprocess._prepare.history import (
    Mark,
    check_mark,
    infer_marks,
    mark,
    messages_of,
    rewind,
)
from promptwire.preprocess._prepare.overflow import drop_oldest_turns
from promptwire.preprocess._prepare.parts import Settings
from promptwire.preprocess._prepare.pipeline import Pipeline, Prepared
from promptwire.preprocess._prepare.tables import row_prompt, table_rows, without_nulls
from promptwire.preprocess._prepare.text_or_ids import build_inputs, check_tokenized
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for

__all__ = [
    "Budget",
    "Context",
    "Mark",
    "Pipeline",
    "Prepared",
    "Settings",
    "Side",
    "append_reply",
    "budget_for",
    "build_inputs",
    "check_mark",
    "check_tokenized",
    "drop_oldest_turns",
    "extend",
    "infer_marks",
    "mark",
    "messages_of",
    "open_reply",
    "prepare_batch",
    "prepare_pairs",
    "prompt_list",
    "restore",
    "rewind",
    "row_prompt",
    "table_rows",
    "without_nulls",
]
