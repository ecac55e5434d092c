"""Every private name of transformers and mistral-common that preprocessing uses.

Each is looked up at first use. If a later transformers has dropped one, that is an error or a
warning, and the tests of this module fail.
"""

import importlib
import warnings
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from promptwire.inputs import UnsupportedError

if TYPE_CHECKING:
    from jinja2 import Environment
    from tokenizers import Tokenizer

_Data = TypeVar("_Data")

_CHAT = "transformers.utils.chat_template_utils"
# What `apply_chat_template` does to messages, in order, with the version that began to.
_MESSAGE_STEPS = {
    "_normalize_chat_messages": (5, 24),
    "_plain_template_data": (5, 23),
    "_alias_reasoning_fields": (5, 21),
}


def template_environment() -> "Environment":
    """The sandboxed Jinja environment of `apply_chat_template`.

    The public function cannot be told the time, and copies the whole chat at each call.
    """
    if (compile_template := _find(_CHAT, "_compile_jinja_template")) is None:
        raise UnsupportedError("chats cannot be rendered with this version of transformers")
    return cast("Environment", compile_template("").environment)


def normalize_message(message: _Data) -> _Data:
    """A message as the installed version of transformers hands it to a template."""
    messages = [message]
    for name, since in _MESSAGE_STEPS.items():
        if step := _find(_CHAT, name, since):
            messages = step(messages)
    return messages[0]


def plain_template_data(value: _Data) -> _Data:
    """Tools or variables as the installed version of transformers hands them to a template."""
    convert = _find(_CHAT, "_plain_template_data", _MESSAGE_STEPS["_plain_template_data"])
    return convert(value) if convert else value


def builtin_response_template(tokenizer: object, config: object) -> dict[str, object] | None:
    """The response template that transformers' own server has for this type of model, if any."""
    lookup = _find("transformers.cli.serving.utils", "get_response_template")
    # Older versions take a model and newer ones its config, so this object serves as both.
    model = SimpleNamespace(config=config, model_type=getattr(config, "model_type", None))
    return lookup(tokenizer, model) if lookup else None


def image_token_counter(processor: object) -> Callable[[int, int], int] | None:
    """A function from an image's height and width to its number of tokens, if there is one."""
    if count := getattr(processor, "_get_num_multimodal_tokens", None):
        return lambda height, width: int(count(image_sizes=[(height, width)]).num_image_tokens[0])
    # Many processors never had the method. LLaVA's did, so this warns only if it is gone.
    _find("transformers.models.llava.processing_llava", "LlavaProcessor._get_num_multimodal_tokens")
    return None


def tekken_backend(file: str) -> "Tokenizer":
    """The `tokenizers` tokenizer that has the ids of a `tekken.json` file."""
    if (
        convert := _find("transformers.integrations.mistral.tokenizer", "MistralConverter")
    ) is None:
        raise UnsupportedError("tekken.json cannot be converted with this version of transformers")
    return cast("Tokenizer", convert(file).converted())


def mistral_request_normalizer(tokenizer: object) -> Callable[[object], Any]:
    """The step of a `MistralTokenizer` between validating a chat request and encoding it."""
    step = attrgetter("_instruct_request_normalizer.from_chat_completion_request")(tokenizer)
    return cast(Callable[[object], Any], step)


def optional_file(name: str, filename: str, revision: str | None) -> str | None:
    """The local path of a model's file, or `None` if it is missing or the hub cannot be reached."""
    from transformers.utils.hub import cached_file

    return cached_file(
        name,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


@cache
def _find(module: str, name: str, since: tuple[int, int] = (0, 0)) -> Callable[..., Any] | None:
    """The function, or `None`. Warns if it is missing from a version that should have it."""
    from transformers import __version__ as version

    try:
        return cast(Callable[..., Any], attrgetter(name)(importlib.import_module(module)))
    except (ImportError, AttributeError) as error:
        if tuple(map(int, version.split(".")[:2])) >= since:
            warnings.warn(
                f"promptwire cannot use {module}.{name} in transformers {version} ({error}), so "
                "its results may differ; upgrade promptwire, or install an older transformers",
                stacklevel=1,
            )
        return None
