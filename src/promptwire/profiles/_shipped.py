"""The profiles that come with promptwire."""

from collections.abc import Sequence

from promptwire._config import GEMMA_MODELS
from promptwire._config.settings import Generation
from promptwire.profiles._profile import ModelProfile


class SmolLM2(ModelProfile):
    """Small decoder-only models for text and chat."""

    profile_name = "smollm2"

    default_id: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model_ids: Sequence[str] = tuple(
        f"HuggingFaceTB/SmolLM2-{size}{kind}"
        for size in ("135M", "360M", "1.7B")
        for kind in ("-Instruct", "")
    )
    url: str | None = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct"
    generation: Generation = Generation(max_new_tokens=256, temperature=0.2, top_p=0.9)


class SmolVLM(ModelProfile):
    """Small models that take images and video."""

    profile_name = "smolvlm"

    default_id: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model_ids: Sequence[str] = tuple(
        f"HuggingFaceTB/SmolVLM-{size}Instruct" for size in ("256M-", "500M-", "")
    )
    url: str | None = "https://huggingface.co/HuggingFaceTB/SmolVLM-256M-Instruct"
    generation: Generation = Generation(max_new_tokens=256)


class FlanT5(ModelProfile):
    """Encoder-decoder models that follow instructions."""

    default_id: str = "google/flan-t5-small"
    model_ids: Sequence[str] = tuple(
        f"google/flan-t5-{size}" for size in ("small", "base", "large", "xl", "xxl")
    )
    url: str | None = "https://huggingface.co/google/flan-t5-small"
    generation: Generation = Generation(max_new_tokens=128)


class Whisper(ModelProfile):
    """Speech to text."""

    default_id: str = "openai/whisper-tiny"
    model_ids: Sequence[str] = tuple(
        f"openai/whisper-{size}" for size in ("tiny", "base", "small", "medium", "large-v3")
    )
    url: str | None = "https://huggingface.co/openai/whisper-tiny"
    requirements: Sequence[str] = ("soundfile", "soxr")
    # Half of the decoder's 448 positions, which leaves the rest for earlier context.
    generation: Generation = Generation(max_new_tokens=224)


class MiniLM(ModelProfile):
    """Cross encoders, for `bridge.score`."""

    profile_name = "minilm"

    default_id: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model_ids: Sequence[str] = tuple(f"cross-encoder/ms-marco-MiniLM-L{n}-v2" for n in (6, 12))
    url: str | None = "https://huggingface.co/cross-encoder/ms-marco-MiniLM-L6-v2"


class Gemma(ModelProfile):
    """Google's Gemma models. They are gated: accept their terms on the hub first."""

    default_id: str = GEMMA_MODELS["gemma-2-2b"]
    model_ids: Sequence[str] = tuple(GEMMA_MODELS.values())
    url: str | None = "https://huggingface.co/google/gemma-2-2b"
    generation: Generation = Generation(max_new_tokens=100, temperature=0.8, repetition_penalty=1.1)


SHIPPED = (SmolLM2, SmolVLM, FlanT5, Whisper, MiniLM, Gemma)
