"""The types: prompts, processed inputs, sampling parameters and errors, with their checks."""

from promptwire.inputs._checks import embeds_inputs, token_inputs, validate_prompt
from promptwire.inputs._errors import (
    ContextLengthError,
    EngineError,
    InputError,
    PromptwireError,
    UnsupportedError,
)
from promptwire.inputs._json import from_json, json_schema, to_json
from promptwire.inputs._limits import DEFAULT_LIMITS as DEFAULT_LIMITS
from promptwire.inputs._limits import Limits
from promptwire.inputs._processed import EMBEDDING_ID as EMBEDDING_ID
from promptwire.inputs._processed import (
    DecoderInputs,
    DecoderOnlyInputs,
    EmbedsInputs,
    EncoderDecoderInputs,
    EncoderInputs,
    MultiModalEncDecInputs,
    MultiModalInputs,
    PlaceholderRange,
    ProcessorInputs,
    SingletonInputs,
    TokenInputs,
)
from promptwire.inputs._processed import decoder_side as decoder_side
from promptwire.inputs._processed import ids_of as ids_of
from promptwire.inputs._processed import prompt_side as prompt_side
from promptwire.inputs._processed import unexpanded_ids_of as unexpanded_ids_of
from promptwire.inputs._prompts import (
    ChatPrompt,
    DataPrompt,
    DecoderOnlyPrompt,
    DecoderPrompt,
    EmbedsPrompt,
    EncoderDecoderPrompt,
    EncoderPrompt,
    ExplicitEncoderDecoderPrompt,
    MultiModalDataDict,
    MultiModalUUIDDict,
    Prompt,
    PromptType,
    SingletonPrompt,
    StreamingInput,
    TextPrompt,
    TokensPrompt,
)
from promptwire.inputs._prompts import TokenIds as TokenIds
from promptwire.inputs._sampling import MAX_SEED as MAX_SEED
from promptwire.inputs._sampling import SamplingParams, StructuredOutputs
from promptwire.inputs._sampling import changed_fields as changed_fields

__all__ = [
    "ChatPrompt",
    "ContextLengthError",
    "DataPrompt",
    "DecoderInputs",
    "DecoderOnlyInputs",
    "DecoderOnlyPrompt",
    "DecoderPrompt",
    "EmbedsInputs",
    "EmbedsPrompt",
    "EncoderDecoderInputs",
    "EncoderDecoderPrompt",
    "EncoderInputs",
    "EncoderPrompt",
    "EngineError",
    "ExplicitEncoderDecoderPrompt",
    "InputError",
    "Limits",
    "MultiModalDataDict",
    "MultiModalEncDecInputs",
    "MultiModalInputs",
    "MultiModalUUIDDict",
    "PlaceholderRange",
    "ProcessorInputs",
    "Prompt",
    "PromptType",
    "PromptwireError",
    "SamplingParams",
    "SingletonInputs",
    "SingletonPrompt",
    "StreamingInput",
    "StructuredOutputs",
    "TextPrompt",
    "TokenInputs",
    "TokensPrompt",
    "UnsupportedError",
    "embeds_inputs",
    "from_json",
    "json_schema",
    "to_json",
    "token_inputs",
    "validate_prompt",
]
