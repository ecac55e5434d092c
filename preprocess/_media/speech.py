"""Models whose encoder takes audio and no text, such as Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from promptwire.inputs import (
    EncoderDecoderInputs,
    InputError,
    MultiModalEncDecInputs,
    MultiModalInputs,
    PlaceholderRange,
    TokenInputs,
)
from promptwire.inputs._values import copy_tree, join_path
from promptwire.preprocess._media.expansion import Expander, describe_items
from promptwire.preprocess._media.recheck import reidentify, renewed
from promptwire.preprocess._model import ModelInfo

# The encoder has no vocabulary, so this id only marks its positions.
_FILLER = 0


def encode_audio(
    expander: Expander,
    model: ModelInfo,
    encoder: Mapping[str, Any],
    decoder: Mapping[str, Any] | None,
    salt: str | None,
    path: str,
    with_tensors: bool,
) -> EncoderDecoderInputs:
    """Both sides. A single prompt is both `encoder` and `decoder`."""
    is_pair = encoder is not decoder
    where = join_path(path, "encoder_prompt") if is_pair else path
    data = encoder.get("multi_modal_data", {})
    _check_one_clip(data, join_path(where, "multi_modal_data"))
    if is_pair and encoder.get("prompt_token_ids", encoder.get("prompt")):
        raise InputError(
            f"{where} has text or ids, but this model's encoder takes only audio; "
            'leave it empty ("prompt": ""), and put them in decoder_prompt'
        )
    if "token_type_ids" in encoder:
        raise InputError(f"{join_path(where, 'token_type_ids')} cannot go with audio")
    ids = _decoder_ids(
        expander, model, decoder, join_path(path, "decoder_prompt") if is_pair else path
    )

    scope = expander.scope(salt, encoder.get("mm_processor_kwargs"), where)
    uuids = encoder.get("multi_modal_uuids", {}).get("audio")
    items = expander.store.identify("audio", data["audio"], uuids, scope, where)
    processed = expander.store.process(items[0], scope, with_tensors=with_tensors)
    encoded: Any = describe_items({"audio": items}, scope, [], []) | _positions(model)
    if with_tensors:
        encoded["mm_kwargs"] = copy_tree(processed.tensors, where)
    start: TokenInputs = {"type": "token", "prompt_token_ids": ids}
    if salt is not None:
        encoded["cache_salt"] = start["cache_salt"] = salt
    return {"encoder": cast(MultiModalEncDecInputs, encoded), "decoder": start}


def recheck_audio(
    expander: Expander, model: ModelInfo, inputs: MultiModalInputs, path: str, with_tensors: bool
) -> MultiModalInputs:
    _check_one_clip(inputs["mm_data"], join_path(path, "mm_data"))
    for key, expected in _positions(model).items():
        if inputs.get(key) != expected:
            raise InputError(
                f"{join_path(path, key)} was changed, but it is the same for every clip; "
                "edit the prompt and preprocess it again"
            )
    scope, items = reidentify(expander, inputs, path)
    needs_tensors = with_tensors or "mm_kwargs" in inputs
    processed = expander.store.process(items["audio"][0], scope, with_tensors=needs_tensors)
    return renewed(inputs, items, copy_tree(processed.tensors, path), path, with_tensors)


def _check_one_clip(data: Mapping[str, Sequence[object]], path: str) -> None:
    counts = {modality: len(items) for modality, items in data.items()}
    if counts != {"audio": 1}:
        has = " and ".join(f"{count} {modality}" for modality, count in counts.items()) or "no"
        raise InputError(f"{path} has {has} items, but this model takes exactly one audio item")


def _positions(model: ModelInfo) -> Any:
    count = getattr(model.config, "max_source_positions", 1)
    return {
        "prompt_token_ids": [_FILLER] * count,
        "encoder_prompt_token_ids": [_FILLER] * count,
        "unexpanded_token_ids": [_FILLER],
        "mm_placeholders": {"audio": [PlaceholderRange(0, count)]},
    }


def _decoder_ids(
    expander: Expander, model: ModelInfo, prompt: Mapping[str, Any] | None, path: str
) -> list[int]:
    """The given ids with one start token, which goes after any earlier context."""
    tokenizer = expander.splicer.tokenizer
    ids: list[int] = list((prompt or {}).get("prompt_token_ids", ()))
    if prompt and "prompt_token_ids" not in prompt:
        ids = tokenizer.encode(prompt["prompt"], add_special_tokens=False)
    opening = _opening(model)
    start = opening[0]
    if ids.count(start) > 1:
        text = tokenizer.decode([start], skip_special_tokens=False)
        raise InputError(f"{path or 'the prompt'} has {ids.count(start)} {text!r}, but needs one")
    if start in ids:
        return ids
    context_token = getattr(model.generation_config, "prev_sot_token_id", None)
    if context_token is None:
        context_token = tokenizer.reference.convert_tokens_to_ids("<|startofprev|>")
    split = 0
    if ids[:1] == [context_token]:
        tags = (i for i in range(1, len(ids)) if ids[i] in tokenizer.special_ids)
        split = next(tags, len(ids))
    context, rest = ids[:split], ids[split:]
    has_tags = bool(rest) and rest[0] in tokenizer.special_ids
    return context + ([start] if has_tags else opening) + rest


def language_tags(model: ModelInfo, decoder_ids: Sequence[int]) -> dict[int, list[int]]:
    """If the ids stop where the language goes: each language's id, and the tags that it opens."""
    if tuple(decoder_ids[-1:]) != model.decoder_start_ids:
        return {}
    settings = model.generation_config
    return {token: _tags(settings, token) for token in _languages(settings).values()}


def _opening(model: ModelInfo) -> list[int]:
    """The start token, and the tags that the model's generation config settles."""
    settings = model.generation_config
    languages = _languages(settings)
    language = _language_id(settings, languages)
    if languages and language is None:
        # Only the weights can tell the language. Assuming English would have the model
        # translate any other speech.
        return list(model.decoder_start_ids)
    return [*model.decoder_start_ids, *_tags(settings, language)]


def _languages(settings: object) -> Mapping[str, int]:
    is_multilingual = getattr(settings, "is_multilingual", True)
    return (getattr(settings, "lang_to_id", None) or {}) if is_multilingual else {}


def _tags(settings: object, language: int | None) -> list[int]:
    tags: list[int | None] = []
    if language is not None:
        task = getattr(settings, "task", None) or "transcribe"
        tags += [language, getattr(settings, "task_to_id", {}).get(task)]
    if not getattr(settings, "return_timestamps", False):
        tags.append(getattr(settings, "no_timestamps_token_id", None))
    return [tag for tag in tags if tag is not None]


def _language_id(settings: object, languages: Mapping[str, int]) -> int | None:
    if isinstance(name := getattr(settings, "language", None), str):
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().strip("<|>"))
        return languages.get(f"<|{code}|>")
    forced: dict[int, int | None] = dict(getattr(settings, "forced_decoder_ids", None) or ())
    return forced.get(1) if forced.get(1) in languages.values() else None
