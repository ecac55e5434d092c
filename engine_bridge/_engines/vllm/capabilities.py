"""The most that the vLLM engine can do. An open engine declares the part that fits its model."""

from promptwire.engine_bridge._protocol import DEFAULT_PARAMETERS, Capabilities

CAPABILITIES = Capabilities(
    name="vllm",
    features=frozenset(
        {
            "embeds",
            "mixed_embeds",
            "encoder_decoder",
            "image",
            "audio",
            "video",
            "cache_salt",
            "cached_tokens",
            "score",
            "embed",
            "pin",
            "update_weights",
            "sleep",
            "reset_cache",
        }
    ),
    parameters=DEFAULT_PARAMETERS | {"allowed_token_ids"},
    max_logprobs=20,
    processes_media=True,
    refusals={
        "lora_adapter": 'start it with engine_options={"enable_lora": True}',
        "sleep": 'start it with engine_options={"enable_sleep_mode": True}',
        "embeds_prompt_logprobs": 'open the model with engine="transformers"',
        "token_type_ids": 'it takes them only to score; open the model with engine="transformers"',
    },
)
