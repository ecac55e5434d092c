"""Strategies for encoder-decoder pairs, data prompts, prompts of any kind and session chunks."""

from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import DataPrompt, ExplicitEncoderDecoderPrompt, Prompt, StreamingInput
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._basic_prompts import (
    embeds_prompts,
    id_lists,
    text_prompts,
    tokens_prompts,
)
from promptwire.testing.strategies._chats import chat_prompts, chats
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._params import sampling_params
from promptwire.testing.strategies._target import Target, target_of
from promptwire.testing.strategies._text import salts, texts


def prompts(*, preprocessor: InputPreprocessor | None = None) -> st.SearchStrategy[Prompt]:
    """Draw prompts of every kind that the model accepts. They shrink towards a plain string.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.

    Returns:
        A strategy for prompts.

    Raises:
        InvalidArgument: An argument is invalid.
    """
    target = target_of(preprocessor)
    kinds: list[st.SearchStrategy[Prompt]] = [
        *([] if target.needs_audio else [target.accepted(_bare_prompts(target))]),
        text_prompts(preprocessor=preprocessor),
        tokens_prompts(preprocessor=preprocessor),
    ]
    if target.is_encoder_decoder is not True:
        kinds.append(embeds_prompts(preprocessor=preprocessor))
    if target.is_encoder_decoder is not False:
        kinds.append(encoder_decoder_prompts(preprocessor=preprocessor))
    if target.takes_chats:
        kinds.append(chat_prompts(preprocessor=preprocessor))
    if _formats(target):
        kinds.append(data_prompts(preprocessor=preprocessor))
    return st.one_of(kinds)


def encoder_decoder_prompts(
    *, preprocessor: InputPreprocessor | None = None
) -> st.SearchStrategy[ExplicitEncoderDecoderPrompt]:
    """Draw encoder-decoder pairs, whose decoder prompt is given, `None` or absent.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.

    Returns:
        A strategy for `ExplicitEncoderDecoderPrompt`.

    Raises:
        InvalidArgument: An argument is invalid, or the model is decoder-only.
    """
    target = target_of(preprocessor)
    if target.is_encoder_decoder is False:
        raise InvalidArgument(f"{preprocessor!r} is decoder-only, and takes no pairs")
    encoders: st.SearchStrategy[object] = (
        st.builds(lambda clip: {"prompt": "", "multi_modal_data": {"audio": clip}}, items("audio"))
        if target.needs_audio
        else _bare_prompts(target)
        | text_prompts(preprocessor=preprocessor)
        | tokens_prompts(preprocessor=preprocessor)
    )
    bare = _bare_prompts(target, 8)
    decoders = st.none() | bare | bare.map(_as_dict)
    pairs: st.SearchStrategy[Any] = st.fixed_dictionaries(
        {"encoder_prompt": encoders}, optional={"decoder_prompt": decoders}
    )
    return target.accepted(pairs)


def data_prompts(*, preprocessor: InputPreprocessor | None = None) -> st.SearchStrategy[DataPrompt]:
    """Draw prompts in the built-in data formats: `openai-chat`, `image` and `audio`.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.

    Returns:
        A strategy for `DataPrompt`.

    Raises:
        InvalidArgument: An argument is invalid, or the model accepts none of these formats.
    """
    target = target_of(preprocessor)
    drawn: list[st.SearchStrategy[Any]] = [
        st.fixed_dictionaries(
            {"data": data, "data_format": st.just(name)}, optional={"cache_salt": salts()}
        )
        for name, data in _formats(target).items()
    ]
    if not drawn:
        raise InvalidArgument(f"{preprocessor!r} takes none of the built-in data formats")
    return target.accepted(st.one_of(drawn))


def streaming_inputs(
    *, preprocessor: InputPreprocessor | None = None, chat: bool = False
) -> st.SearchStrategy[StreamingInput]:
    """Draw chunks that can follow one another in a session.

    Each chunk fits in the context by itself. None has a salt, or parameters with `n` above 1.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        chat: Draw chat turns instead of text, ids and embeddings.

    Returns:
        A strategy for `StreamingInput`.

    Raises:
        InvalidArgument: An argument is invalid, the model is an encoder-decoder model, or `chat` is
            set and the model has no working chat template.
    """
    target = target_of(preprocessor)
    if target.is_encoder_decoder:
        raise InvalidArgument(f"{preprocessor!r} is an encoder-decoder model, and has no sessions")
    if chat and not target.takes_chats:
        raise InvalidArgument(f"{preprocessor!r} has no chat template that renders a chat")
    bare = _bare_prompts(target)
    rows = embeds_prompts(preprocessor=preprocessor).map(
        lambda prompt: {"prompt_embeds": prompt["prompt_embeds"]}
    )
    chunks: st.SearchStrategy[Any] = (
        chats(target, 1, first_turn=False) if chat else bare | bare.map(_as_dict) | rows
    )
    params = st.none() | sampling_params(preprocessor=preprocessor, max_n=1)
    return st.builds(StreamingInput, target.accepted(chunks), params)


def _bare_prompts(target: Target, max_size: int = 60) -> st.SearchStrategy[str | list[int]]:
    return texts(target.markers, min(max_size, target.max_length)) | id_lists(target, max_size)


def _as_dict(bare: str | list[int]) -> object:
    return {"prompt" if isinstance(bare, str) else "prompt_token_ids": bare}


def _formats(target: Target) -> dict[str, st.SearchStrategy[object]]:
    formats: dict[str, st.SearchStrategy[object]] = {}
    if target.takes_chats:
        formats["openai-chat"] = chats(target, 2, first_turn=False)
    for modality in ("image", "audio"):
        if target.preprocessor is None or modality in dict(target.placeholders):
            formats[modality] = items(modality)
    return formats
