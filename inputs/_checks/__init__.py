"""Every check of a prompt, or of processed inputs, that needs no model."""

from promptwire.inputs._checks.chat_values import check_fields
from promptwire.inputs._checks.checked_types import (
    CheckedChat,
    CheckedData,
    CheckedEmbeds,
    CheckedMedia,
    CheckedMessage,
    CheckedOptions,
    CheckedPair,
    CheckedPrompt,
    CheckedRequest,
    CheckedText,
    CheckedTokens,
)
from promptwire.inputs._checks.embeds import check_finite
from promptwire.inputs._checks.media import MODALITIES, split_items
from promptwire.inputs._checks.processed import (
    checked_inputs,
    checked_request,
    embeds_inputs,
    is_processed,
    token_inputs,
)
from promptwire.inputs._checks.prompts import PROMPT_KEYS, checked_prompt, validate_prompt
from promptwire.inputs._checks.tools import CheckedToolChoice, check_choice_has_tool, tool_names

__all__ = [
    "MODALITIES",
    "PROMPT_KEYS",
    "CheckedChat",
    "CheckedData",
    "CheckedEmbeds",
    "CheckedMedia",
    "CheckedMessage",
    "CheckedOptions",
    "CheckedPair",
    "CheckedPrompt",
    "CheckedRequest",
    "CheckedText",
    "CheckedTokens",
    "CheckedToolChoice",
    "check_choice_has_tool",
    "check_fields",
    "check_finite",
    "checked_inputs",
    "checked_prompt",
    "checked_request",
    "embeds_inputs",
    "is_processed",
    "split_items",
    "token_inputs",
    "tool_names",
    "validate_prompt",
]
