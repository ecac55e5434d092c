"""The start token and the language and task tags of a speech model's decoder prompt."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from promptwire.inputs import InputError
from promptwire.preprocess._model import ModelInfo
from promptwire.preprocess._tokenize import TextTokenizer

_TAG = re.compile(r"<\|([^<>|]{1,100})\|>")


def check_tags(tokenizer: TextTokenizer, text: str, path: str) -> None:
    """Refuse text that looks like a tag but is no token, since it would be read as speech."""
    for name in dict.fromkeys(_TAG.findall(text)):
        if len(tokenizer.encode(f"<|{name}|>", add_special_tokens=False)) > 1:
            near = _nearest_tag(tokenizer, name.strip().lower())
            raise InputError(
                f"{path or 'the prompt'} has {f'<|{name}|>'!r}, which is no token of this model; "
                + (f"did you mean '<|{near}|>'?" if near else "take it out")
            )


def _nearest_tag(tokenizer: TextTokenizer, name: str) -> str | None:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    known = _TAG.findall("".join(tokenizer.reference.get_added_vocab()))
    if (exact := TO_LANGUAGE_CODE.get(name, name)) in known:
        return exact
    longer = [tag for tag in known if name in tag]
    near = get_close_matches(name, longer or known, n=1, cutoff=0 if longer else 0.5)
    return near[0] if near else None


def complete_decoder_ids(
    model: ModelInfo, tokenizer: TextTokenizer, ids: list[int], path: str
) -> list[int]:
    """The ids with exactly one start token, which goes after any earlier transcript."""
    default = _default_start(model)
    start = default[0]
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
    return context + ([start] if has_tags else default) + rest


def language_tags(model: ModelInfo, decoder_ids: Sequence[int]) -> dict[int, list[int]]:
    """Map each language's id to its tags, if the language is the next token after these ids."""
    if tuple(decoder_ids[-1:]) != model.decoder_start_ids:
        return {}
    settings = model.generation_config
    return {token: _tags(settings, token) for token in _languages(settings).values()}


def _default_start(model: ModelInfo) -> list[int]:
    """The start token, and the tags that the model's generation config determines."""
    settings = model.generation_config
    languages = _languages(settings)
    language = _language_id(settings, languages)
    if languages and language is None:
        # Only the model can detect the language. Assuming English would have the model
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
