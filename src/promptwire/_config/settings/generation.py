"""Generation settings under transformers' names, and their conversions."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from promptwire._config.settings.number_types import (
    Count,
    Cutoff,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Probability,
)
from promptwire.inputs import InputError, SamplingParams, UnsupportedError

if TYPE_CHECKING:
    from transformers import GenerationConfig

# At these values a field has no effect, so no engine needs to support it.
_NEUTRAL: dict[str, object] = {
    "min_length": 0,
    "early_stopping": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "use_cache": True,
    "top_k": 0,
    "top_p": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "diversity_penalty": 0,
    "encoder_repetition_penalty": 1,
    "length_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_scores": False,
}
_DROPPED = {
    "penalty_alpha": "contrastive search",
    "num_beam_groups": "group beam search",
    "diversity_penalty": "group beam search",
    "force_words_ids": "constrained beam search",
    "constraints": "constrained beam search",
    "forced_decoder_ids": "forced decoder ids (pass a decoder_prompt instead)",
}
_UNSUPPORTED_BY_BRIDGES = {
    "pad_token_id": "no reply is padded",
    "bos_token_id": "the tokenizer adds the first token, unless the prompt is ids",
    "output_attentions": "a Result has no attentions",
    "output_hidden_states": "a Result has no hidden states",
    "output_scores": "a Result has no scores, but SamplingParams(logprobs=k) gives logprobs",
}
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# The fields that SamplingParams has too. All others go in `extra_args`, under their own names.
_PARAMETERS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
}


def _field(description: str) -> Any:
    return Field(default=None, description=description)


class Generation(BaseModel):
    """A profile's generation defaults, named as in transformers' `GenerationConfig`.

    A field that is `None` is not set. Decoding is greedy unless you set `do_sample`, a sampling
    field such as `temperature`, or `num_return_sequences` above 1 without beams.

    Raises:
        pydantic.ValidationError: A field is unknown or out of range, or a sampling field is
            combined with `do_sample=False`.
        UnsupportedError: A field asks for a feature that transformers 5 dropped.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_new_tokens: PositiveCount | None = _field("The most tokens to generate.")
    min_new_tokens: Count | None = _field("The fewest tokens to generate.")
    min_length: Count | None = _field("The fewest tokens in prompt and reply together.")
    max_time: Positive | None = _field("End the reply after this many seconds.")
    num_return_sequences: PositiveCount | None = _field("How many replies to give.")

    do_sample: bool | None = _field("Sample, rather than take the likeliest token.")
    temperature: NonNegative | None = _field("0 always takes the likeliest token.")
    top_k: Count | None = _field("Sample from this many of the likeliest tokens.")
    top_p: Probability | None = _field("Sample from the likeliest tokens that add up to this.")
    typical_p: Probability | None = _field("Keep the most typical tokens that add up to this.")
    epsilon_cutoff: Cutoff | None = _field("Never sample a token less likely than this.")
    eta_cutoff: Cutoff | None = _field("The same, with a bound that follows the entropy.")

    num_beams: PositiveCount | None = _field("The width of a beam search.")
    early_stopping: bool | Literal["never"] | None = _field("When a beam search ends.")
    length_penalty: Number | None = _field("Above 0, a beam search favours long replies.")

    repetition_penalty: Positive | None = _field("Penalise repeats; 1 is off.")
    encoder_repetition_penalty: Positive | None = _field("Favour the prompt's tokens.")
    no_repeat_ngram_size: Count | None = _field("Never repeat this many tokens in a row.")
    encoder_no_repeat_ngram_size: Count | None = _field("Never copy this many from the prompt.")
    exponential_decay_length_penalty: tuple[Count, Positive] | None = _field(
        "From which token on, and by what factor, the end token gains."
    )
    bad_words_ids: list[list[Count]] | None = _field("Id sequences that never appear.")
    suppress_tokens: list[Count] | None = _field("Ids that never appear.")
    begin_suppress_tokens: list[Count] | None = _field("Ids that never come first.")
    forced_bos_token_id: Count | None = _field("The id that comes first.")
    forced_eos_token_id: Count | list[Count] | None = _field("The id that ends a full reply.")
    renormalize_logits: bool | None = _field("Normalise the scores after they were changed.")
    remove_invalid_values: bool | None = _field("Replace scores that are NaN or infinite.")
    use_cache: bool | None = _field("Use the KV cache.")

    pad_token_id: Count | None = _field("For to_generation_config() alone.")
    bos_token_id: Count | None = _field("For to_generation_config() alone.")
    eos_token_id: Count | list[Count] | None = _field("The ids that end a reply.")
    decoder_start_token_id: Count | None = _field("The id that the decoder starts from.")

    output_attentions: bool | None = _field("For to_generation_config() alone.")
    output_hidden_states: bool | None = _field("For to_generation_config() alone.")
    output_scores: bool | None = _field("For to_generation_config() alone.")

    penalty_alpha: NonNegative | None = _field("Dropped by transformers 5.")
    num_beam_groups: PositiveCount | None = _field("Dropped by transformers 5.")
    diversity_penalty: Number | None = _field("Dropped by transformers 5.")
    force_words_ids: list[object] | None = _field("Dropped by transformers 5.")
    constraints: list[object] | None = _field("Dropped by transformers 5.")
    forced_decoder_ids: list[object] | None = _field("Dropped by transformers 5.")

    @model_validator(mode="after")
    def _refuse_what_cannot_apply(self) -> Self:
        active = _effective_fields(self)
        for name, feature in _DROPPED.items():
            if name in active:
                raise UnsupportedError(f"{name} cannot be used: transformers 5 dropped {feature}")
        if self.do_sample is False:
            for name in SAMPLING_FIELDS:
                if name in active and (name != "temperature" or active[name] not in (0, 1)):
                    raise ValueError(f"{name} shapes sampling, but do_sample is false")
        return self


def to_sampling_params(generation: Generation) -> SamplingParams:
    """Convert for a bridge. Fields that `SamplingParams` lacks go in its `extra_args`."""
    extra_args = _effective_fields(generation)
    for name, reason in _UNSUPPORTED_BY_BRIDGES.items():
        if name in extra_args:
            raise UnsupportedError(f"{name} cannot be used with a bridge: {reason}")
    fields = {
        ours: extra_args.pop(name) for name, ours in _PARAMETERS.items() if name in extra_args
    }
    extra_args.pop("do_sample", None)
    if not _uses_sampling(generation):
        fields["temperature"] = 0
    if (end := extra_args.pop("eos_token_id", None)) is not None:
        # In transformers these ids replace the model's end tokens, so those are ignored.
        fields.update(stop_token_ids=[end] if isinstance(end, int) else end, ignore_eos=True)
    return SamplingParams(**fields, extra_args=extra_args)


def to_generation_config(generation: Generation) -> "GenerationConfig":
    """Convert for transformers' `model.generate`."""
    from transformers import GenerationConfig

    fields = generation.model_dump(exclude_none=True, exclude=set(_DROPPED))
    fields = {name: value for name, value in fields.items() if value != []}
    fields["do_sample"] = _uses_sampling(generation)
    if fields["do_sample"]:
        # Left unset, transformers would keep only 50 tokens.
        fields.setdefault("top_k", 0)
    else:
        fields = {name: value for name, value in fields.items() if name not in SAMPLING_FIELDS}
    if any(value for name, value in fields.items() if name.startswith("output_")):
        fields["return_dict_in_generate"] = True
    try:
        return GenerationConfig(**fields)
    except ValueError as error:
        raise InputError(f"transformers refuses these generation defaults: {error}") from error


def _effective_fields(generation: Generation) -> dict[str, Any]:
    """The fields that are set to a value that has an effect."""
    return {
        name: value
        for name, value in generation
        if value is not None and value != [] and value != _NEUTRAL.get(name)
    }


def _uses_sampling(generation: Generation) -> bool:
    if generation.temperature == 0:
        return False
    if generation.do_sample is not None:
        return generation.do_sample
    active = _effective_fields(generation)
    several = active.get("num_return_sequences", 1) > 1 and "num_beams" not in active
    return several or any(name in active for name in SAMPLING_FIELDS)
