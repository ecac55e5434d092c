"""`InputPreprocessor`, the public class of this package."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from promptwire.inputs import (
    DEFAULT_LIMITS,
    EMBEDDING_ID,
    ChatPrompt,
    DataPrompt,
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
    check_name,
    check_vocabulary,
    checks_keywords,
    describe,
)
from promptwire.preprocess._model import ModelInfo, load_model
from promptwire.preprocess._parsed import ParsedReply
from promptwire.preprocess._plugins import IOProcessor
from promptwire.preprocess._prepare import (
    Pipeline,
    Settings,
    Side,
    budget_for,
    prepare_batch,
    prepare_pairs,
)
from promptwire.preprocess._tokenize import ExactPickle, TextTokenizer
from promptwire.preprocess._training import TrainingExample, TrainOn, chat_example

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from promptwire.preprocess._media import MediaCacheStats

_MEDIA_CACHE_BYTES = 2**30
_WHITE = (255, 255, 255)


@checks_keywords
class InputPreprocessor:
    """A preprocessor that checks prompts and turns them into one model's inputs.

    Build one with `from_pretrained`. It loads no weights, and threads may share it. A pickle of it
    keeps its settings and plugins, but not its caches.
    """

    def __init__(
        self, model: ModelInfo, tokenizer: "PreTrainedTokenizerBase", settings: Settings
    ) -> None:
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
        io_processors: Mapping[str, IOProcessor] | None = None,
    ) -> "InputPreprocessor":
        """Load the config and tokenizer of a hub name, a folder or a loaded model.

        Args:
            model: A hub name, a folder or a loaded transformers model.
            tokenizer: A name, folder or tokenizer to use in place of the model's own.
            processor: A name, folder or media processor to use in place of the model's own.
            chat_template: A Jinja template to use in place of the model's own, or the name of one
                of its named templates.
            max_model_len: A length limit to use in place of the model's own. It may be higher only
                if the config states no limit, or if positions are relative, as in T5.
            revision: The hub branch, tag or commit.
            trust_remote_code: Whether the model's own Python code may run.
            dtype: The dtype that prompt embeddings are cast to. A loaded model's is the default.
            limits: Limits on the size of prompts.
            media_cache_bytes: The size of the cache of processed media.
            image_background: The RGB colour that shows through transparent images.
            fetcher: A function that returns the bytes of an `http(s)` URL. Without one, URLs are
                refused.
            io_processors: The plugin for each `data_format`.

        Returns:
            The preprocessor.

        Raises:
            InputError: An option is wrong or unknown, or the model cannot be loaded.
        """
        if not isinstance(limits, Limits):
            raise InputError(f"limits must be a Limits, not {describe(limits)}")
        if max_model_len is not None:
            max_model_len = check_int(max_model_len, "max_model_len", 1)
        if chat_template is not None:
            check_name(chat_template, "chat_template")
        info, loaded_tokenizer = load_model(
            model,
            getattr(processor, "tokenizer", None) if tokenizer is None else tokenizer,
            max_model_len=max_model_len,
            revision=None if revision is None else check_name(revision, "revision"),
            trust_remote_code=check_bool(trust_remote_code, "trust_remote_code"),
            dtype=dtype,
        )
        settings: Settings = {
            "limits": limits,
            "chat_template": chat_template,
            "media_options": {
                "processor": processor,
                "cache_bytes": media_cache_bytes,
                "background": image_background,
                "fetcher": fetcher,
            },
            "io_processors": io_processors,
        }
        self = cls(info, loaded_tokenizer, settings)
        if not isinstance(model, str | os.PathLike):
            self._pipeline.loaded_model = model
        # Media and plugins check their options when they are built, so build them now if given any.
        if not (
            processor is None
            and fetcher is None
            and media_cache_bytes is _MEDIA_CACHE_BYTES
            and image_background is _WHITE
        ):
            _ = self._pipeline.media
        if io_processors is not None:
            _ = self._pipeline.plugins
            self._pipeline.settings["io_processors"] = dict(io_processors)
        return self

    @property
    def model(self) -> ModelInfo:
        """The model's name, config, sizes and limits."""
        return self._pipeline.model

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The transformers tokenizer. Changing it does not affect this preprocessor."""
        return self._pipeline.tokenizer.reference

    @property
    def limits(self) -> Limits:
        """The limits on the size of prompts."""
        return self._pipeline.limits

    def preprocess(
        self,
        prompt: Prompt | ProcessorInputs,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> ProcessorInputs:
        """Check a prompt, and turn it into the model's inputs.

        Args:
            prompt: Any prompt. Processed inputs are checked again and copied.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: "left" or "right" cuts a longer prompt on that side. `None` refuses it.
                A chat loses its oldest turns, whichever side is named.

        Returns:
            The inputs, which share no list or tensor with the prompt.

        Raises:
            ContextLengthError: The prompt is too long, and cannot be truncated.
            InputError: The prompt or an option is wrong.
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
        """Preprocess many prompts. This is faster than calling `preprocess` for each.

        Args:
            prompts: Any prompts, or processed inputs. It may also be a `datasets.Dataset`, a pandas
                DataFrame or an Arrow table, whose columns are a prompt's keys. A null counts as
                absent, and a value in any other column is an error.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: "left" or "right" cuts a longer prompt on that side. `None` refuses it.

        Returns:
            What `preprocess` returns for each prompt, in order.

        Raises:
            InputError: As in `preprocess`. The message names the prompt by its index.
        """
        return prepare_batch(self._pipeline, prompts, max_length, truncate)

    def token_ids(
        self,
        prompt: Prompt | ProcessorInputs,
        *,
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> list[int]:
        """Preprocess a prompt, and return only its token ids.

        Args:
            prompt: Any prompt, or processed inputs.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: "left" or "right" cuts a longer prompt on that side. `None` refuses it.

        Returns:
            The ids, with -1 for each embedding row. For an encoder-decoder model, the encoder's.

        Raises:
            InputError: As in `preprocess`.
        """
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
        """Make a cross encoder's inputs by joining the query with each document.

        Args:
            query: The first text of every pair.
            documents: The second text of each pair.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: "left" or "right" cuts a longer pair on that side. `None` refuses it.
                The longer of the two texts loses tokens first.

        Returns:
            One input for each document, with `token_type_ids` if the model takes them.

        Raises:
            ContextLengthError: A pair is too long, and cannot be truncated.
            InputError: A text or an option is wrong.
        """
        budget = budget_for(self.model.max_model_len, max_length, truncate)
        return prepare_pairs(self._pipeline, query, documents, budget)

    def training_example(
        self,
        chat: ChatPrompt | DataPrompt,
        *,
        train_on: TrainOn = "assistant",
        max_length: int | None = None,
        truncate: Side | None = None,
    ) -> TrainingExample:
        """Turn a finished chat into ids, a loss mask and the message of each token.

        Args:
            chat: A chat prompt, or a data prompt whose plugin makes one. It is rendered without a
                generation prompt.
            train_on: "assistant" trains on every reply, from after its header to its end token.
                "last_assistant" trains on the last one, and "all" on every token but the media's.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: "left" or "right" drops the oldest turns of a longer chat. `None` refuses it.

        Returns:
            The example. Its `message_index` counts the messages of `chat`, dropped ones included.

        Raises:
            ContextLengthError: The chat is too long, and cannot be truncated.
            InputError: The chat or an option is wrong, the chat has nothing to train on, or its
                template leaves it unproved which tokens are the assistant's.
            UnsupportedError: The model is an encoder-decoder.
        """
        checked = checked_request(chat, "", self.limits)
        return chat_example(self._pipeline, checked, train_on, max_length, truncate)

    def decode(self, ids: TokenIds, *, skip_special_tokens: bool = True) -> str:
        """Turn token ids into text.

        Args:
            ids: The ids. An embedding row's -1 is skipped, and so is an id that has no token.
            skip_special_tokens: Whether to leave special tokens out of the text.

        Returns:
            The text, with its spaces unchanged.

        Raises:
            InputError: An id is not an integer, or is outside the vocabulary.
        """
        checked = self._check_ids(ids, "ids")
        skip = check_bool(skip_special_tokens, "skip_special_tokens")
        return self._pipeline.tokenizer.decode(checked, skip_special_tokens=skip)

    def parse_reply(self, token_ids: TokenIds, chat: ChatPrompt) -> ParsedReply:
        """Turn the ids of a reply into an assistant's message, with no engine.

        Args:
            token_ids: The sampled ids, with or without the end token.
            chat: The prompt that they answer.

        Returns:
            The message, and what could not be parsed. A malformed reply raises no error.

        Raises:
            InputError: An id is outside the vocabulary, or `chat` is not a valid chat prompt.
        """
        ids = self._check_ids(token_ids, "token_ids")
        checked = checked_request(chat, "chat", self.limits)
        if "messages" not in checked:
            raise InputError('chat must be a chat prompt, such as {"messages": [...]}')
        renderer = self._pipeline.chat
        prompt_ids = renderer.render(checked, "chat")["prompt_token_ids"]
        return renderer.reply_parser(prompt_ids, checked, None).parse(ids)

    def _check_ids(self, ids: TokenIds, path: str) -> list[int]:
        checked = check_ids(ids, path, self.limits, low=EMBEDDING_ID)
        check_vocabulary(checked, path, max(self.model.vocab_size, self._pipeline.tokenizer.size))
        return checked

    def register_io_processor(self, name: str, plugin: IOProcessor) -> None:
        """Register a data plugin, replacing any plugin of the same name.

        Args:
            name: The `data_format` that the plugin handles.
            plugin: An object with a `pre_process` method.

        Raises:
            InputError: The name is not a non-empty string, or the object is not a plugin.
        """
        self._pipeline.plugins.register(name, plugin)
        settings = self._pipeline.settings
        settings["io_processors"] = {**(settings["io_processors"] or {}), name: plugin}

    def media_cache_stats(self) -> "MediaCacheStats":
        """Return the hits, misses and bytes of the cache of processed media."""
        return self._pipeline.media.stats()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.model, ExactPickle(self.tokenizer), self._pipeline.settings)

    def __copy__(self) -> "InputPreprocessor":
        return type(self)(self.model, self.tokenizer, self._pipeline.settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.model.name!r}>"


def pipeline_of(preprocessor: InputPreprocessor) -> Pipeline:
    """A preprocessor's implementation, for the bridge and the command line."""
    return preprocessor._pipeline
