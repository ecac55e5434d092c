"""Text, id and embedding prompts."""

from typing import Any

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from promptwire.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from promptwire.preprocess import InputPreprocessor
from promptwire.testing.strategies._media import items
from promptwire.testing.strategies._target import Target, check_size, target_of
from promptwire.testing.strategies._text import salts, texts

_NO_MEDIA = {"multi_modal_data": st.none(), "mm_processor_kwargs": st.none()}


def text_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 200
) -> st.SearchStrategy[TextPrompt]:
    """Text of up to `max_size` characters, at times with media where the model takes it."""
    check_size(max_size, "max_size")
    target = target_of(preprocessor)
    return target.accepted(_text_prompts(target, max_size))


def tokens_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 32
) -> st.SearchStrategy[TokensPrompt]:
    """Up to `max_size` ids as a list, tuple, array or tensor, to the ends of the model's table."""
    check_size(max_size, "max_size")
    target = target_of(preprocessor)
    required: dict[str, st.SearchStrategy[Any]] = {
        "prompt_token_ids": id_lists(target, max_size).flatmap(_containers)
    }
    if target.needs_audio:
        required["multi_modal_data"] = st.fixed_dictionaries({"audio": items("audio")})
    return target.accepted(_with_options(required, prompt=st.none() | st.just("a label")))


def embeds_prompts(
    *, preprocessor: InputPreprocessor | None = None, max_size: int = 8
) -> st.SearchStrategy[EmbedsPrompt]:
    """Up to `max_size` rows of any float dtype: a tensor or array, at times with a batch axis."""
    check_size(max_size, "max_size")
    target = target_of(preprocessor)
    if target.is_encoder_decoder:
        raise InvalidArgument(
            f"{preprocessor!r} is an encoder-decoder model, and takes no embeddings"
        )
    rows = _embeddings(target.hidden_size, min(max_size, target.room))
    return _with_options({"prompt_embeds": rows}, prompt=st.none() | st.just("a label"))


def id_lists(target: Target, max_size: int) -> st.SearchStrategy[list[int]]:
    last = target.vocab_size - 1
    # The lowest ids are special tokens and single bytes in most vocabularies.
    ids = (
        st.integers(0, last)
        | st.integers(0, min(last, 300))
        | st.integers(0, 1).map(lambda n: last - n)
    )
    return st.lists(ids, min_size=1, max_size=min(max_size, target.room))


def _with_options(
    required: dict[str, st.SearchStrategy[Any]], **more: st.SearchStrategy[Any]
) -> st.SearchStrategy[Any]:
    optional = {"cache_salt": salts(), **_NO_MEDIA, **more}
    return st.fixed_dictionaries(
        required, optional={key: optional[key] for key in optional if key not in required}
    )


@st.composite
def _text_prompts(draw: st.DrawFn, target: Target, max_size: int) -> TextPrompt:
    text = texts(target.markers, min(max_size, target.room, target.limits.max_text_chars))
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
def _containers(draw: st.DrawFn, ids: list[int]) -> Any:
    import numpy

    form = draw(st.sampled_from(["list", "tuple", "array", "list of NumPy integers", "tensor"]))
    if form == "tensor":
        import torch

        return torch.tensor(ids)
    array = numpy.array(ids)
    return {"list": ids, "tuple": tuple(ids), "array": array}.get(form, list(array))


@st.composite
def _embeddings(draw: st.DrawFn, width: int | None, max_size: int) -> Any:
    import torch

    shape = draw(st.integers(1, max_size)), width or draw(st.integers(1, 16))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    # Even the largest scale stays finite in float16.
    rows = torch.randn(shape, generator=generator) * draw(st.sampled_from([0, 0.1, 1e-30, 1000]))
    rows = rows.to(
        draw(st.sampled_from([torch.float32, torch.float64, torch.half, torch.bfloat16]))
    )
    if draw(st.booleans()):
        rows = rows.T.contiguous().T
    if draw(st.booleans()):
        rows = rows[None]
    form = draw(st.sampled_from(["tensor", "leaf", "array"]))
    if form == "array" and rows.dtype != torch.bfloat16:
        return rows.numpy()
    return rows.requires_grad_(form == "leaf")
