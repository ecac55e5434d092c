"""Hypothesis strategies for prompts, media and parameters.

Each works with no argument. Given `preprocessor=`, it draws only what that model accepts, with
room left for a reply, and raises `InvalidArgument` if the model accepts nothing of that kind.
"""

from promptwire.inputs._system import needs_extra

with needs_extra("testing", "promptwire.testing.strategies"):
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
    from promptwire.testing.strategies._singletons import (
        embeds_prompts,
        text_prompts,
        tokens_prompts,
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
