"""What the embedded engine can do. Importing this loads neither torch nor transformers."""

from promptwire.engine_bridge._protocol import Capabilities

EXTRA_ARGS = frozenset(
    {
        "bad_words_ids",
        "begin_suppress_tokens",
        "decoder_start_token_id",
        "early_stopping",
        "encoder_no_repeat_ngram_size",
        "encoder_repetition_penalty",
        "epsilon_cutoff",
        "eta_cutoff",
        "exponential_decay_length_penalty",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "length_penalty",
        "max_time",
        "min_length",
        "no_repeat_ngram_size",
        "num_beams",
        "remove_invalid_values",
        "renormalize_logits",
        "repeat_last_n",
        "suppress_tokens",
        "typical_p",
        "use_cache",
        "watermark",
    }
)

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
"""Generation fields of transformers that are not taken, each with the reason."""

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
        }
    ),
    extra_args=EXTRA_ARGS,
    refusals=REFUSED_EXTRA_ARGS,
)
