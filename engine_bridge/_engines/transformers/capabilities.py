"""What the embedded engine can do. Importing this loads neither torch nor transformers."""

from typing import TypedDict

from promptwire.engine_bridge._protocol import DEFAULT_PARAMETERS, Capabilities


class ExtraArgs(TypedDict, total=False):
    """The `SamplingParams.extra_args` that this engine applies, after they have been checked."""

    bad_words_ids: list[list[int]]
    begin_suppress_tokens: list[int]
    decoder_start_token_id: int
    early_stopping: bool | str
    encoder_no_repeat_ngram_size: int
    encoder_repetition_penalty: float
    epsilon_cutoff: float
    eta_cutoff: float
    exponential_decay_length_penalty: tuple[int, float]
    forced_bos_token_id: int
    forced_eos_token_id: list[int]
    length_penalty: float
    max_time: float
    min_length: int
    no_repeat_ngram_size: int
    num_beams: int
    remove_invalid_values: bool
    renormalize_logits: bool
    repeat_last_n: int
    suppress_tokens: list[int]
    typical_p: float
    use_cache: bool
    watermark: dict[str, object] | None


EXTRA_ARGS = frozenset(ExtraArgs.__annotations__)

REFUSED_EXTRA_ARGS = {
    "constraints": "transformers 5 dropped constrained beam search",
    "force_words_ids": "transformers 5 dropped constrained beam search",
    "diversity_penalty": "transformers 5 dropped group beam search",
    "num_beam_groups": "transformers 5 dropped group beam search",
    "penalty_alpha": "transformers 5 dropped contrastive search",
    "forced_decoder_ids": "transformers 5 dropped it; give the ids as the decoder_prompt",
    "output_attentions": "a result holds no attentions",
    "output_hidden_states": "a result holds no hidden states",
    "output_scores": "a result holds no scores; ask for logprobs",
    "pad_token_id": "no reply is padded",
    "bos_token_id": "the tokenizer adds the first token; to use another, give the prompt as ids",
    "eos_token_id": "set stop_token_ids, with ignore_eos to drop the model's own end tokens",
    "do_sample": "set temperature, which is 0 for greedy decoding",
    "max_new_tokens": "set max_tokens",
    "min_new_tokens": "set min_tokens",
    "num_return_sequences": "set n",
}
"""The generation fields of transformers that this engine refuses, each with the reason."""

CAPABILITIES = Capabilities(
    name="transformers",
    features=frozenset(
        {
            "embeds",
            "mixed_embeds",
            "embeds_prompt_logprobs",
            "encoder_decoder",
            "image",
            "audio",
            "video",
            "token_type_ids",
            "cache_salt",
            "cached_tokens",
            "score",
            "embed",
            "loglikelihood",
            "update_weights",
            "sleep",
            "reset_cache",
        }
    ),
    parameters=DEFAULT_PARAMETERS | {"allowed_token_ids"},
    extra_args=EXTRA_ARGS,
    refusals=REFUSED_EXTRA_ARGS,
)
