"""The most that each kind of server can do. A connection narrows it to what the server has on."""

from promptwire.engine_bridge._protocol import Capabilities

VLLM_SERVER = Capabilities(
    name="vLLM server",
    features=frozenset({"embeds", "mixed_embeds", "embed", "image", "cache_salt", "cached_tokens"}),
    processes_media=True,
)

# Left out, though the server has fields of those names: its presence and frequency penalties count
# the prompt too, and its JSON schemas skip the keywords that it does not know. It has no salts.
LLAMA_CPP_SERVER = Capabilities(
    name="llama.cpp server",
    features=frozenset({"cached_tokens"}),
    parameters=frozenset(
        {
            "min_tokens",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "seed",
            "repetition_penalty",
            "logit_bias",
            "bad_words",
            "logprobs",
        }
    ),
    extra_args=frozenset({"repeat_last_n"}),
)
