"""The types of checked prompts: copies of a user's prompts in one normal form.

Each is a dict. An optional key is absent unless it has a value, ids are a list, embeddings are a
2-D tensor, and each modality has a list of items. The classes are final, so a test such as
`"messages" in prompt` narrows the union.
"""

from typing import NotRequired, TypeAlias, final

from typing_extensions import TypedDict

from promptwire.inputs._checks.tools import CheckedToolChoice
from promptwire.inputs._processed import ProcessorInputs
from promptwire.inputs._system import Tensor


class CheckedMedia(TypedDict, total=False):
    """The media keys of a checked prompt. An item that is `None` is looked up by its uuid."""

    multi_modal_data: dict[str, list[object]]
    multi_modal_uuids: dict[str, list[str | None]]
    mm_processor_kwargs: dict[str, object]
    media_io_kwargs: dict[str, dict[str, object]]


class CheckedOptions(CheckedMedia, total=False):
    """The optional keys that text, token, data and chat prompts have in common."""

    cache_salt: str


@final
class CheckedText(CheckedOptions):
    """A checked `TextPrompt`, or a checked string."""

    prompt: str


@final
class CheckedTokens(CheckedOptions):
    """A checked `TokensPrompt`, or a checked list of ids."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    token_type_ids: NotRequired[list[int]]


@final
class CheckedEmbeds(TypedDict):
    """A checked `EmbedsPrompt`. It has no media, and has both or neither of the ids and the mask.

    The two have an entry for each row. An id is `EMBEDDING_ID` exactly where the mask is false.
    """

    prompt_embeds: Tensor
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


@final
class CheckedPair(TypedDict):
    """A checked `ExplicitEncoderDecoderPrompt`. Only its encoder side may have media."""

    encoder_prompt: CheckedText | CheckedTokens
    decoder_prompt: NotRequired[CheckedText | CheckedTokens]


@final
class CheckedData(CheckedOptions):
    """A checked `DataPrompt`."""

    data: object
    data_format: str


class CheckedMessage(TypedDict):
    """A message of a checked chat. It may have further keys, for the template to read.

    No value is `None`, and `tool_calls` is not empty. An assistant's message has `content`, and
    any reasoning as `reasoning_content`. A call's arguments are a dict, unless they were text that
    is no JSON object. Every part that holds text has the type `text`.
    """

    role: str
    content: NotRequired[str | list[dict[str, object]] | None]
    tool_calls: NotRequired[list[dict[str, object]]]
    reasoning_content: NotRequired[str]


@final
class CheckedChat(CheckedOptions):
    """A checked `ChatPrompt`."""

    messages: list[CheckedMessage]
    tools: NotRequired[list[dict[str, object]]]
    tool_choice: NotRequired[CheckedToolChoice]
    chat_template_kwargs: NotRequired[dict[str, object]]
    add_generation_prompt: NotRequired[bool]
    trust_content: NotRequired[bool]


CheckedPrompt: TypeAlias = (
    CheckedText | CheckedTokens | CheckedEmbeds | CheckedPair | CheckedData | CheckedChat
)
CheckedRequest: TypeAlias = CheckedPrompt | ProcessorInputs
"""What `checked_request` returns. `is_processed` tells the two apart."""
