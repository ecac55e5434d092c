"""The types that promptwire takes and returns: prompts, inputs, sampling parameters and errors."""

# An import written `name as name` is private: it is shared with the other parts of promptwire,
# and may change in any release. Only the names in `__all__` are public.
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
from promptwire.inputs._messages import ChatMessage, ContentPart, ToolCall
from promptwire.inputs._processed import (
    EMBEDDING_ID,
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
    decoder_side,
    ids_of,
    prompt_side,
)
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
from promptwire.inputs._sampling import unchecked_copy as unchecked_copy

__all__ = [
    "EMBEDDING_ID",
    "ChatMessage",
    "ChatPrompt",
    "ContentPart",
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
    "ToolCall",
    "UnsupportedError",
    "decoder_side",
    "embeds_inputs",
    "from_json",
    "ids_of",
    "json_schema",
    "prompt_side",
    "to_json",
    "token_inputs",
    "validate_prompt",
]
