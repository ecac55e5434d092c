"""Hypothesis strategies for prompts, media and sampling parameters.

Every strategy works without arguments. With `preprocessor=`, it draws only what that model accepts
and leaves room for a reply. It raises `InvalidArgument` if the model accepts nothing of that kind.
"""

from promptwire.inputs._system import needs_extra

with needs_extra("testing", "promptwire.testing.strategies"):
    from promptwire.testing.strategies._basic_prompts import (
        embeds_prompts,
        text_prompts,
        tokens_prompts,
    )
    from promptwire.testing.strategies._chats import chat_prompts
    from promptwire.testing.strategies._invalid import invalid_prompts
    from promptwire.testing.strategies._media import audio_clips, images
    from promptwire.testing.strategies._params import sampling_params
    from promptwire.testing.strategies._prompts import (
        data_prompts,
        encoder_decoder_prompts,
        prompts,
        streaming_inputs,
    )

__all__ = [
    "audio_clips",
    "chat_prompts",
    "data_prompts",
    "embeds_prompts",
    "encoder_decoder_prompts",
    "images",
    "invalid_prompts",
    "prompts",
    "sampling_params",
    "streaming_inputs",
    "text_prompts",
    "tokens_prompts",
]
