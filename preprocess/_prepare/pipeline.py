"""The dispatch: sends each kind of checked prompt to the function that prepares it."""

from typing import NamedTuple

from promptwire.inputs import ProcessorInputs
from promptwire.inputs._checks import CheckedChat, CheckedRequest, is_processed
from promptwire.preprocess._plugins import FinalPrompt, ResolvedPlugin
from promptwire.preprocess._prepare.chat import PreparedSequence, SessionPosition, prepare_chat
from promptwire.preprocess._prepare.embeddings import prepare_embeddings, without_unused_rows
from promptwire.preprocess._prepare.encoder_decoder import (
    decoder_only_error,
    is_pair,
    prepare_encoder_decoder,
)
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.processed import recheck
from promptwire.preprocess._prepare.text_or_ids import prepare_tokens
from promptwire.preprocess._prepare.truncation import Budget, Side, budget_for, fit_to_budget


class Prepared(NamedTuple):
    """Model-ready inputs, and what a bridge needs to know about the prompt that they came from."""

    inputs: ProcessorInputs
    chat_prompt: CheckedChat | None = None
    """The chat that the ids were made from, after truncation."""
    plugin: ResolvedPlugin | None = None
    """The plugin that made the prompt, if it was a data prompt."""

    @property
    def is_chat(self) -> bool:
        return self.chat_prompt is not None


class Pipeline(ModelParts):
    """The implementation of an `InputPreprocessor`: a model's parts, and the dispatch."""

    def prepare(
        self,
        checked: CheckedRequest,
        *,
        path: str = "",
        max_length: int | None = None,
        truncate: Side | None = None,
        with_tensors: bool = True,
    ) -> Prepared:
        """Turn a checked prompt into inputs, or check processed inputs against the model.

        Args:
            checked: The request. It is not changed, but the result may share objects with it.
            path: How errors name the request, such as `prompts[3]`.
            max_length: The most tokens allowed, if that is fewer than the model's limit.
            truncate: The side to cut a longer prompt from. With `None` it is refused.
            with_tensors: If false, `mm_kwargs` may be left out.
        """
        budget = budget_for(self.model.max_model_len, max_length, truncate)
        with self.rollback_on_error():
            return self.dispatch(checked, budget, path, with_tensors)

    def dispatch(
        self, checked: CheckedRequest, budget: Budget, path: str, with_tensors: bool
    ) -> Prepared:
        """Prepare a request of any kind. Call this inside `rollback_on_error`."""
        request, plugin = self.run_plugin(checked, path)
        if self.model.is_encoder_decoder:
            pair, chat = prepare_encoder_decoder(self, request, budget, path, with_tensors)
            return Prepared(pair, chat, plugin)
        inputs, chat, _ = prepare_decoder_only(self, request, budget, path, with_tensors)
        return Prepared(inputs, chat, plugin)

    def run_plugin(
        self, checked: CheckedRequest, path: str
    ) -> tuple[FinalPrompt | ProcessorInputs, ResolvedPlugin | None]:
        """Replace a data prompt by the prompt that its plugin makes. Others stay as they are."""
        if is_processed(checked) or "data_format" not in checked:
            return checked, None
        return self.plugins.resolve(checked, path)


def prepare_decoder_only(
    parts: ModelParts,
    request: FinalPrompt | ProcessorInputs,
    budget: Budget,
    path: str,
    with_tensors: bool,
    session: SessionPosition | None = None,
) -> PreparedSequence:
    """Prepare a whole prompt for a decoder-only model, or the next chunk of a `session`."""
    if is_pair(request):
        raise decoder_only_error(path)
    if "messages" in request:
        return prepare_chat(parts, request, budget, path, with_tensors, session)
    if is_processed(request):
        inputs = recheck(parts, request, budget, path, with_tensors)
    elif "prompt_embeds" in request:
        embeds = prepare_embeddings(parts.model, request, path)
        parts.check_no_placeholders(embeds.get("prompt_token_ids", ()), path)
        inputs = fit_to_budget(parts, without_unused_rows(embeds), budget, path)
    else:
        continuation = session is not None and not session.is_empty
        inputs = prepare_tokens(parts, request, budget, path, with_tensors, continuation)
    return PreparedSequence(inputs)
