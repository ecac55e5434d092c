"""Hypothesis's entry point, which teaches `st.from_type` our types.

Every user of Hypothesis runs this, so the strategies are imported only when one is asked for.
"""

import importlib
from functools import partial
from typing import TYPE_CHECKING, Any

from promptwire import inputs

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_STRATEGIES = {
    inputs.TextPrompt: "text_prompts",
    inputs.TokensPrompt: "tokens_prompts",
    inputs.EmbedsPrompt: "embeds_prompts",
    inputs.ExplicitEncoderDecoderPrompt: "encoder_decoder_prompts",
    inputs.DataPrompt: "data_prompts",
    inputs.ChatPrompt: "chat_prompts",
    inputs.SamplingParams: "sampling_params",
    inputs.StreamingInput: "streaming_inputs",
}


def register() -> None:
    from hypothesis.strategies import register_type_strategy

    for kind, name in _STRATEGIES.items():
        register_type_strategy(kind, partial(_strategy, name))


def _strategy(name: str, kind: type) -> "SearchStrategy[Any]":
    drawn: SearchStrategy[Any] = getattr(
        importlib.import_module("promptwire.testing.strategies"), name
    )()
    return drawn
