"""The public face of preprocessing."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Never

from promptwire.inputs import (
    DEFAULT_LIMITS,
    EMBEDDING_ID,
    InputError,
    Limits,
    ProcessorInputs,
    Prompt,
    TokenIds,
    TokenInputs,
    ids_of,
    prompt_side,
)
from promptwire.inputs._checks import checked_request
from promptwire.inputs._values import (
    check_bool,
    check_ids,
    check_int,
    check_keys,
    check_name,
    check_vocabulary,
    checks_keywords,
    describe,
)
from promptwire.preprocess._model import ModelInfo, load_model
from promptwire.preprocess._prepare import Pipeline, Side, budget_for, prepare_batch, prepare_pairs
from promptwire.preprocess._tokenize import ExactPickle, TextTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from promptwire.preprocess._media import MediaCacheStats
    from promptwire.preprocess._plugins import IOProcessor

_MEDIA_CACHE_BYTES = 2**30
_WHITE = (255, 255, 255)


@checks_keywords
class InputPreprocessor:
    """Turns prompts into a model's inputs. It loads no weights, and threads may share it.

    Build one with `from_pretrained`. It pickles, with its settings and plugins but not its caches.
    """

    def __init__(
        self, model: ModelInfo, tokenizer: "PreTrainedTokenizerBase", settings: Mapping[str, Any]
    ) -> None:
        self._settings = dict(settings)
        self._pipeline = Pipeline(model, TextTokenizer(tokenizer), **settings)

    @classmethod
    def from_pretrained(
        cls,
        model: "str | os.PathLike[str] | PreTrainedModel",
        *,
        tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerBase | None" = None,
        processor: "str | os.PathLike[str] | ProcessorMixin | None" = None,
        chat_template: str | None = None,
        max_model_len: int | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        dtype: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
        media_cache_bytes: int = _MEDIA_CACHE_BYTES,
        image_background: tuple[int, int, int] = _WHITE,
        fetcher: Callable[[str], bytes] | None = None,
        io_processors: "Mapping[str, IOProcessor] | None" = None,
        **unknown: Never,
    ) -> "InputPreprocessor":
        """Load the config and tokenizer of a hub name, a folder or a loaded model.

        `tokenizer`, `processor` and `chat_template` replace the model's own. `max_model_len`
        lowers its length limit. `dtype` is what embeddings are cast to. `fetcher` gives the bytes
        of an `http(s)` URL; without one, URLs are refused. `io_processors` maps a `data_format`
        to its plugin.
        """
        known = inspect.signature(cls.from_pretrained).parameters.keys() - {"unknown"}
        check_keys(unknown, known, noun="option")
        if not isinstance(limits, Limits):
            raise InputError(f"limits must be a Limits, not {describe(limits)}")
        if max_model_len is not None:
            max_model_len = check_int(max_model_len, "max_model_len", 1)
        if chat_template is not None:
            check_name(chat_template, "chat_template")
        info, loaded_tokenizer = load_model(
            model,
            tokenizer,
            processor,
            max_model_len=max_model_len,
            revision=None if revision is None else check_name(revision, "revision"),
            trust_remote_code=check_bool(trust_remote_code, "trust_remote_code"),
            dtype=dtype,
        )
        media_options = {
            "processor": processor,
            "cache_bytes": media_cache_bytes,
            "background": image_background,
            "fetcher": fetcher,
        }
        settings = {
            "limits": limits,
            "chat_template": chat_template,
            "media_options": media_options,
            "io_processors": io_processors,
        }
        self = cls(info, loaded_tokenizer, settings)
        if not isinstance(model, str | os.PathLike):
            self._pipeline.loaded_model = model
        # These parts check their own options, so one that was given any is built at once.
        if not (
            processor is None
            and fetcher is None
            and media_cache_bytes is _MEDIA_CACHE_BYTES
            and image_background is _WHITE
        ):
            _ = self._pipeline.media
        if io_processors is not None:
            _ = self._pipeline.plugins
            self._settings["io_processors"] = dict(io_processors)
        return self

    @property
    def model(self) -> ModelInfo:
        """The model's name, config, sizes and limits."""
        return self._pipeline.model

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The transformers tokenizer. Changing it later does not change this preprocessor."""
        return self._pipeline.tokenizer.reference

    @property
    def limits(self) -> Limits:
        return self._pipeline.limits

    def preprocess(
        self,
        prompt: Prompt | ProcessorInputs,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> ProcessorInputs:
        """The model's inputs for a prompt. Processed inputs are checked again, and copied.

        A prompt that is longer than `max_length` or the model's limit is refused, unless
        `truncate` names the side to cut. A chat loses its oldest turns, whichever side is named.
        """
        checked = checked_request(prompt, "", self.limits)
        return self._pipeline.prepare(checked, max_length=max_length, truncate=truncate).inputs

    def preprocess_batch(
        self,
        prompts: Iterable[Prompt | ProcessorInputs],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[ProcessorInputs]:
        """What `preprocess` gives for each prompt, only sooner. An error names the prompt."""
        return prepare_batch(self._pipeline, prompts, max_length, truncate)

    def token_ids(
        self,
        prompt: Prompt | ProcessorInputs,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[int]:
        """Just the ids: the encoder's for an encoder-decoder model, and -1 for an embedding row."""
        checked = checked_request(prompt, "", self.limits)
        prepared = self._pipeline.prepare(
            checked, max_length=max_length, truncate=truncate, with_tensors=False
        )
        return ids_of(prompt_side(prepared.inputs))

    def preprocess_pairs(
        self,
        query: str,
        documents: Sequence[str],
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[TokenInputs]:
        """A cross encoder's inputs for the query with each document."""
        budget = budget_for(self.model.max_model_len, max_length, truncate)
        return prepare_pairs(self._pipeline, query, documents, budget)

    def decode(self, ids: TokenIds, *, skip_special_tokens: bool = True) -> str:
        """The text of the ids. An embedding row's -1, or an id with no token, gives nothing."""
        checked = check_ids(ids, "ids", self.limits, low=EMBEDDING_ID)
        tokenizer = self._pipeline.tokenizer
        check_vocabulary(checked, "ids", max(self.model.vocab_size, tokenizer.size))
        skip = check_bool(skip_special_tokens, "skip_special_tokens")
        return tokenizer.decode(checked, skip_special_tokens=skip)

    def register_io_processor(self, name: str, plugin: "IOProcessor") -> None:
        """Have `plugin` turn each `DataPrompt` whose `data_format` is `name` into a prompt."""
        self._pipeline.plugins.register(name, plugin)
        self._settings["io_processors"] = {**(self._settings["io_processors"] or {}), name: plugin}

    def media_cache_stats(self) -> "MediaCacheStats":
        """The hits, misses and bytes of the cache of processed media."""
        return self._pipeline.media.stats()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, ExactPickle(self.tokenizer), self._settings)

    def __copy__(self) -> "InputPreprocessor":
        return type(self)(self.model, self.tokenizer, self._settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.model.name!r}>"


def pipeline_of(preprocessor: InputPreprocessor) -> Pipeline:
    """The parts behind a preprocessor, for the bridge and the command line."""
    return preprocessor._pipeline
