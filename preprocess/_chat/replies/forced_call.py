"""The text with which a prompt ends if `tool_choice` forces a call."""

from collections.abc import Callable

from promptwire.inputs import InputError
from promptwire.inputs._checks import CheckedToolChoice
from promptwire.preprocess._chat.render import Options
from promptwire.preprocess._chat.replies.derive import ID, NAME
from promptwire.preprocess._chat.replies.format import ReplyFormat
from promptwire.preprocess._chat.replies.schema import schemas_of

_CALL_ID = "call00000"


def is_forced(choice: CheckedToolChoice) -> bool:
    return choice not in ("auto", "none")


def call_opening(
    reply_format: ReplyFormat,
    choice: CheckedToolChoice,
    options: Options,
    *,
    prompt: str = "",
    path: str = "tool_choice",
    mask: Callable[[str], str] = str,
) -> str:
    """A call's opening up to the tool's name, or up to the arguments if the name is known.

    It first closes any reasoning that `prompt` has opened. `mask` is applied to the name.

    Raises:
        InputError: The format has no way to force this call.
    """
    if (start := reply_format.call_start) is None:
        raise InputError(
            f"{path} asks for a call, but the chat template shows no format for calls that name "
            'their tool; use "auto", or structured outputs'
        )
    opening = start.after_reasoning if reply_format.opens_reasoning(prompt) else start.plain
    before, _, after = opening.partition(NAME)
    text = before.replace(ID, _CALL_ID)
    is_named = not isinstance(choice, str)
    if is_named or not start.forces_call:
        names = (
            list(schemas_of(options.tools))
            if isinstance(choice, str)
            else [choice["function"]["name"]]
        )
        if len(names) != 1:
            raise InputError(
                f'{path} is "required", but in this chat template a call starts with its tool\'s '
                "name, so only a named function can be forced; name one"
            )
        text += (NAME + after.partition(ID)[0]).replace(NAME, mask(names[0]))
    # Most tokenizers join a space to the word after it, which the model is to choose.
    return text.rstrip(" ")
