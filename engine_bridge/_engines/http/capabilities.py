"""The most that each kind of server can do. A connection narrows it to what the server has on."""

from promptwire.engine_bridge._protocol import Capabilities

VLLM_SERVER = Capabilities(
    name="vLLM server",
    features=frozenset({"embeds", "mixed_embeds", "embed", "image", "cache_salt", "cached_tokens"}),
    processes_media=True,
    refusals={
        "embeds": "start it with --enable-prompt-embeds",
        "image": "start it with --enable-scale-out",
        "logprobs": "they would not be raw; start it with --logprobs-mode raw_logprobs",
    },
)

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
    refusals={
        "cache_salt": "every client shares its cache",
        "presence_penalty": "it would count the prompt as well as the reply",
        "frequency_penalty": "it would count the prompt as well as the reply",
        "structured_outputs": "it takes no regex, and skips parts of a schema without a word",
    },
)
