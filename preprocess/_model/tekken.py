"""Chats for a Tekken tokenizer (`tekken.json`), whose chat format is code in mistral-common.

transformers leaves such chats to that library, so there is no Jinja template. The template here is
one call to the same code, which gives the rest of promptwire text to guard, continue and parse.
mistral-common can also write a plain template, but that quotes JSON tool results a second time and
keeps trailing spaces, so its ids are not transformers'.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike, fspath
from os.path import basename
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from promptwire.inputs._system import needs_extra
from promptwire.preprocess._model.transformers_private import (
    mistral_request_normalizer,
    tekken_backend,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TEMPLATE = "{{ render_tekken_chat(messages, tools, reasoning_effort | default(none)) }}"
_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def tekken_chat_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase | None:
    """A tokenizer with a chat template to use for this one's chats, if it is Tekken and has none.

    It has the same ids, but reads the text of a control token as that token.
    """
    if tokenizer.chat_template:
        return None
    # transformers wraps mistral-common's tokenizer if it can, and otherwise converts the file.
    wrapped = getattr(tokenizer, "tokenizer", None)
    if instruct := getattr(wrapped, "instruct_tokenizer", None):
        file = instruct.tokenizer.file_path
    else:
        file = tokenizer.init_kwargs.get("vocab_file")
    name = fspath(file) if isinstance(file, str | PathLike) else ""
    if not (name.endswith(".json") and "tekken" in basename(name)):
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None) or tekken_backend(name)
    return _ChatTokenizer(backend, name, wrapped)


class _ChatTokenizer(TokenizersBackend):
    """A tokenizer whose template can call `render_tekken_chat`."""

    def __init__(self, backend: "Tokenizer", file: str, mistral: object) -> None:
        self._file, self._given = file, mistral
        # transformers leaves this constructor without annotations.
        super().__init__(  # type: ignore[no-untyped-call]
            tokenizer_object=backend, chat_template=_TEMPLATE, **_SPECIAL_TOKENS
        )

    @property
    def special_tokens_map(self) -> dict[str, Any]:
        """The variables that a template gets from its tokenizer."""
        return {**super().special_tokens_map, "render_tekken_chat": self._render}

    @cached_property
    def _mistral(self) -> Any:
        with needs_extra("mistral", "A chat with a tekken.json tokenizer"):
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
        return self._given or MistralTokenizer.from_file(self._file)

    def _render(
        self,
        messages: Sequence[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] | None,
        reasoning_effort: str | None,
    ) -> str:
        mistral = self._mistral
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

        for message in messages:
            parts = content if isinstance(content := message.get("content"), list) else ()
            if any(part["type"] not in ("text", "thinking") for part in parts):
                # mistral-common would fetch an item's URL, and expand it without the processor.
                raise ValueError("media needs the model's own processor and chat template")
        chat: dict[str, Any] = {"messages": list(messages), "tools": tools or None}
        if reasoning_effort is not None:
            chat["reasoning_effort"] = reasoning_effort
        # Its validator is skipped, since it refuses a chat that ends with the assistant's message.
        request = mistral_request_normalizer(mistral)(ChatCompletionRequest.from_openai(**chat))
        ids = mistral.instruct_tokenizer.encode_instruct(request).tokens
        return str(mistral.decode(ids, special_token_policy=SpecialTokenPolicy.KEEP))
