"""What a strategy needs to know about the model that it draws for."""

import functools
import warnings
from dataclasses import dataclass
from typing import TypeVar, cast

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import DEFAULT_LIMITS, InputError, Limits, Prompt, UnsupportedError
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.testing.strategies._tools import Tool

_T = TypeVar("_T")

_USUAL_MARKERS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "[INST]", "[SEP]")
_QUESTION = {"role": "user", "content": "Hi"}


@dataclass(frozen=True)
class Target:
    """A model's sizes and special tokens. The defaults are typical values, for no model."""

    preprocessor: InputPreprocessor | None = None
    vocab_size: int = 1000
    hidden_size: int | None = None
    max_length: int = 2048
    """The length of the longest prompt that leaves room for a reply."""
    limits: Limits = DEFAULT_LIMITS
    markers: tuple[str, ...] = _USUAL_MARKERS
    """The texts of special tokens, except the media placeholders."""
    placeholders: tuple[tuple[str, str], ...] = ()
    """Each modality that a prompt may have, with the text that stands for an item."""
    needs_audio: bool = False
    is_encoder_decoder: bool | None = None

    def accepts(self, prompt: object) -> bool:
        return self.preprocessor is None or self._token_ids(self.preprocessor, prompt) is not None

    def _token_ids(self, preprocessor: InputPreprocessor, prompt: object) -> list[int] | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return preprocessor.token_ids(cast(Prompt, prompt), max_length=self.max_length)
        except (InputError, UnsupportedError):
            return None

    def accepted(self, drawn: st.SearchStrategy[_T]) -> st.SearchStrategy[_T]:
        """Filter out the rare draws that only the model can refuse, such as text with no tokens."""
        return drawn if self.preprocessor is None else drawn.filter(self.accepts)

    @property
    def takes_chats(self) -> bool:
        return self.accepts({"messages": [{"role": "user", "content": "Hi"}]})

    @functools.cached_property
    def takes_reasoning(self) -> bool:
        reply = {"role": "assistant", "content": "Hi", "reasoning_content": "quince"}
        return self._prints(
            {"messages": [_QUESTION, reply], "add_generation_prompt": False}, "quince"
        )

    @functools.cached_property
    def max_calls(self) -> int:
        """How many calls to draw in one message: 2, or less if the template cannot print them."""
        return next((count for count in (2, 1) if self._prints_calls(count)), 0)

    def _prints_calls(self, count: int) -> bool:
        tool, words = Tool("search", {"query": "string"}), ["quince", "medlar"][:count]
        calls = [tool.call(i, {"query": word}) for i, word in enumerate(words)]
        messages = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": call["id"], "content": "damson"} for call in calls),
        ]
        return self._prints({"messages": messages, "tools": [tool.schema()]}, *words, "damson")

    def _prints(self, chat: object, *words: str) -> bool:
        """Whether the model takes this chat, and its tokens have these words."""
        if self.preprocessor is None:
            return True
        ids = self._token_ids(self.preprocessor, chat)
        return ids is not None and all(word in self.preprocessor.decode(ids) for word in words)


def target_of(preprocessor: object, **sizes: object) -> Target:
    """Check a strategy's `preprocessor` and size arguments, and describe the model."""
    for name, value in sizes.items():
        if type(value) is not int or value < 1:
            raise InvalidArgument(f"{name}={value!r} must be an integer of at least 1")
    if preprocessor is None:
        return Target()
    if not isinstance(preprocessor, InputPreprocessor):
        raise InvalidArgument(f"preprocessor={preprocessor!r} must be an InputPreprocessor or None")
    pipeline, model = pipeline_of(preprocessor), preprocessor.model
    needs_audio = pipeline.may_take_media and pipeline.media.encodes_audio
    placeholders = {"audio": ""} if needs_audio else {}
    if pipeline.may_take_media and not needs_audio:
        placeholders = {name: text for name, (text, _) in pipeline.media.placeholders.items()}
    specials = sorted(pipeline.tokenizer.special_ids)[:16]
    markers = (pipeline.tokenizer.decode([token], skip_special_tokens=False) for token in specials)
    return Target(
        preprocessor=preprocessor,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_length=max(1, model.max_model_len - (not model.is_encoder_decoder)),
        limits=preprocessor.limits,
        markers=tuple(text for text in markers if text and text not in placeholders.values()),
        placeholders=tuple(placeholders.items()),
        needs_audio=needs_audio,
        is_encoder_decoder=model.is_encoder_decoder,
    )
