"""A Hypothesis plugin that registers a strategy for each of our types, for `st.from_type`.

Hypothesis loads it in every test run, so the strategies are imported only when one is used.
"""

import importlib
from functools import partial
from typing import TYPE_CHECKING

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


def _strategy(name: str, kind: type) -> "SearchStrategy[object]":
    strategies = importlib.import_module("promptwire.testing.strategies")
    strategy: SearchStrategy[object] = getattr(strategies, name)()
    return strategy
