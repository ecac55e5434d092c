"""Processed inputs that a caller passes back in: checked again, but never expanded again."""

from promptwire.inputs import EMBEDDING_ID, DecoderOnlyInputs, SingletonInputs, ids_of
from promptwire.inputs._values import check_vocabulary, join_path
from promptwire.preprocess._prepare.embeddings import model_embeddings, without_unused_rows
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.text_or_ids import check_token_types
from promptwire.preprocess._prepare.truncation import Budget, fit_to_budget


def recheck(
    parts: ModelParts, inputs: SingletonInputs, budget: Budget, path: str, with_tensors: bool
) -> DecoderOnlyInputs:
    """Check one sequence's inputs against the model, and fit them to the budget."""
    if inputs["type"] != "multimodal":
        parts.check_no_placeholders(inputs.get("prompt_token_ids", ()), path)
    fits = len(ids_of(inputs)) <= budget.room
    checked = recheck_content(parts, inputs, path, with_tensors and fits)
    return fit_to_budget(parts, checked, budget, path, with_tensors)


def recheck_content(
    parts: ModelParts, inputs: SingletonInputs, path: str, with_tensors: bool
) -> DecoderOnlyInputs:
    """Check one sequence's ids, token types, embeddings and media, but not its length."""
    for key in ("prompt_token_ids", "unexpanded_token_ids", "encoder_prompt_token_ids"):
        if isinstance(ids := inputs.get(key), list):
            check_vocabulary(ids, join_path(path, key), parts.model.vocab_size)
    if inputs["type"] == "multimodal":
        return parts.media.recheck(inputs, path=path, with_tensors=with_tensors)
    if inputs["type"] == "token":
        check_token_types(parts, inputs.get("token_type_ids"), path)
        return inputs
    embeds = inputs.copy()
    embeds["prompt_embeds"] = model_embeddings(inputs["prompt_embeds"], parts.model, path)
    if "prompt_token_ids" in embeds and max(embeds["prompt_token_ids"]) == EMBEDDING_ID:
        del embeds["prompt_token_ids"]
    return without_unused_rows(embeds)
