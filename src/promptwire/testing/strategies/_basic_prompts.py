"""Strategies for prompts of text, token ids and embeddings."""

from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._target import Target, target_of
from promptwire.testing.strategies._text import salts, texts

_NO_MEDIA = {"multi_modal_data": st.none(), "mm_processor_kwargs": st.none()}


def text_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 200
) -> st.SearchStrategy[TextPrompt]:
    """Draw text prompts, some with media if the model accepts it.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_size: The most characters of text.

    Returns:
        A strategy for `TextPrompt`.

    Raises:
        InvalidArgument: An argument is invalid.
    """
    target = target_of(preprocessor, max_size=max_size)
    return target.accepted(_text_prompts(target, max_size))


def tokens_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 32
) -> st.SearchStrategy[TokensPrompt]:
    """Draw token ids as a list, tuple, array or tensor, from the whole vocabulary.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_size: The most ids.

    Returns:
        A strategy for `TokensPrompt`.

    Raises:
        InvalidArgument: An argument is invalid.
    """
    target = target_of(preprocessor, max_size=max_size)
    required: dict[str, st.SearchStrategy[object]] = {
        "prompt_token_ids": id_lists(target, max_size).flatmap(_containers)
    }
    if target.needs_audio:
        required["multi_modal_data"] = st.fixed_dictionaries({"audio": items("audio")})
    return target.accepted(_with_options(required, prompt=st.none() | st.just("a label")))


def embeds_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 8
) -> st.SearchStrategy[EmbedsPrompt]:
    """Draw embeddings as a tensor or array of any float dtype, some with a batch axis.

    Args:
        preprocessor: Draw only what this preprocessor's model accepts.
        max_size: The most rows.

    Returns:
        A strategy for `EmbedsPrompt`.

    Raises:
        InvalidArgument: An argument is invalid, or the model is an encoder-decoder model.
    """
    target = target_of(preprocessor, max_size=max_size)
    if target.is_encoder_decoder:
        raise InvalidArgument(
            f"{preprocessor!r} is an encoder-decoder model, and takes no embeddings"
        )
    rows = _embeddings(target.hidden_size, min(max_size, target.max_length))
    return _with_options({"prompt_embeds": rows}, prompt=st.none() | st.just("a label"))


def id_lists(target: Target, max_size: int) -> st.SearchStrategy[list[int]]:
    last = target.vocab_size - 1
    # The lowest ids are special tokens and single bytes in most vocabularies.
    lowest, highest = st.integers(0, min(last, 300)), st.integers(0, 1).map(lambda n: last - n)
    ids = st.integers(0, last) | lowest | highest
    return st.lists(ids, min_size=1, max_size=min(max_size, target.max_length))


def _with_options(
    required: dict[str, st.SearchStrategy[object]], **more: st.SearchStrategy[object]
) -> st.SearchStrategy[Any]:
    optional = {"cache_salt": salts(), **_NO_MEDIA, **more}
    return st.fixed_dictionaries(
        required, optional={key: optional[key] for key in optional if key not in required}
    )


@st.composite
def _text_prompts(draw: st.DrawFn, target: Target, max_size: int) -> TextPrompt:
    text = texts(target.markers, min(max_size, target.max_length, target.limits.max_text_chars))
    prompt: TextPrompt = draw(_with_options({"prompt": text}))
    if target.needs_audio:
        prompt["multi_modal_data"] = {"audio": draw(items("audio"))}
    elif len(target.placeholders) > 0 and draw(st.booleans()):
        modality, placeholder = draw(st.sampled_from(target.placeholders))
        media = draw(st.lists(items(modality), min_size=1, max_size=2))
        for _ in media:
            before = draw(st.booleans())
            prompt["prompt"] = placeholder * before + prompt["prompt"] + placeholder * (not before)
        prompt["multi_modal_data"] = {modality: media}
    return prompt


@st.composite
def _containers(draw: st.DrawFn, ids: list[int]) -> object:
    import numpy

    form = draw(st.sampled_from(["list", "tuple", "array", "list of NumPy integers", "tensor"]))
    if form == "tensor":
        import torch

        return torch.tensor(ids)
    array = numpy.array(ids)
    return {"list": ids, "tuple": tuple(ids), "array": array}.get(form, list(array))


@st.composite
def _embeddings(draw: st.DrawFn, width: int | None, max_size: int) -> object:
    import torch

    shape = draw(st.integers(1, max_size)), width or draw(st.integers(1, 16))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    # Even the largest scale stays finite in float16.
    rows = torch.randn(shape, generator=generator) * draw(st.sampled_from([0, 0.1, 1e-30, 1000]))
    dtypes = [torch.float32, torch.float64, torch.half, torch.bfloat16]
    rows = rows.to(draw(st.sampled_from(dtypes)))
    if draw(st.booleans()):
        rows = rows.T.contiguous().T
    if draw(st.booleans()):
        rows = rows[None]
    form = draw(st.sampled_from(["tensor", "leaf", "array"]))
    if form == "array" and rows.dtype != torch.bfloat16:
        return rows.numpy()
    return rows.requires_grad_(form == "leaf")
