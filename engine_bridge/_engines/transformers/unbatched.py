"""A request that runs by itself, with whatever cache and arguments `generate` would give it.

This serves beams, and the models whose state cannot be cut and joined, such as Mamba.
"""

import copy
from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from promptwire.engine_bridge._engines.transformers.beams import BeamSearch
from promptwire.engine_bridge._engines.transformers.sequence import Sequence, sample
from promptwire.inputs import UnsupportedError, ids_of, prompt_side

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Unbatched:
    """One sequence, or the `n` that take their replies from one beam search."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self._first = sequence
        self._steps = self._run()

    def step(self) -> None:
        next(self._steps, None)

    def drop_ended(self) -> None:
        self.sequences = [sequence for sequence in self.sequences if not sequence.ended]

    def serves(self, other: Sequence) -> bool:
        """Whether `other` would repeat this beam search."""
        ours, theirs = self._first.request, other.request
        return (
            other.extra.get("num_beams", 1) > 1
            and theirs.inputs is ours.inputs
            and other.network is self._first.network
            and theirs.index != ours.index
            and theirs.max_tokens == ours.max_tokens
            and theirs.params.replace(seed=0) == ours.params.replace(seed=0)
            and other.seed == self._first.seed
        )

    def _run(self) -> Iterator[None]:
        sequence = self._first
        decoder = _Decoder(sequence)
        if sequence.extra.get("num_beams", 1) == 1:
            while True:
                sample([sequence], decoder.logits)
                yield
                decoder.advance(sequence.ids[-1:])
        search = BeamSearch(sequence)
        while search.extend(decoder.logits):
            yield
            decoder.advance(search.last_tokens, search.parents)
        for member in self.sequences:
            member.prompt_logprobs = sequence.prompt_logprobs
            member.prompt_top = sequence.prompt_top
            search.answer(member)


class _Decoder:
    """The loop of `generate`, a step at a time. `logits` has a row for each beam."""

    def __init__(self, sequence: Sequence) -> None:
        self._network = network = sequence.network
        self._model = network.model
        # `generate` fills every unset field from the model's generation config; this twin has none.
        twin = copy.copy(network.model)
        twin.generation_config = GenerationConfig()
        config = GenerationConfig(
            max_new_tokens=sequence.request.max_tokens,
            num_beams=sequence.extra.get("num_beams", 1),
            use_cache=sequence.extra.get("use_cache", True),
            decoder_start_token_id=sequence.ids[0] if network.side else None,
        )
        if sequence.inputs["type"] == "embeds":
            if not config.use_cache:
                raise UnsupportedError("extra_args.use_cache cannot be off for prompt_embeds")
            if "inputs_embeds" not in signature(twin.prepare_inputs_for_generation).parameters:
                raise UnsupportedError(f"{type(twin).__name__} cannot generate from prompt_embeds")
        prepared: Any = GenerationMixin.generate(
            twin, generation_config=config, custom_generate=_hand_back, **_arguments(sequence)
        )
        self._ids, config, self._arguments = prepared
        whole = sequence.needs_prompt_logits and "logits_to_keep" in self._arguments
        first = self._arguments | {"logits_to_keep": 0} if whole else self._arguments
        outputs = self._model._prefill(self._ids, config, first)
        if sequence.needs_prompt_logits:
            sequence.record_prompt(0, outputs.logits[0, -sequence.prompt_length :])
        self._take(outputs)

    def advance(self, tokens: list[int], parents: list[int] | None = None) -> None:
        if parents is not None:
            self._reorder(self._network.tensor(parents))
        self._ids = torch.cat([self._ids, self._network.tensor(tokens)[:, None]], dim=1)
        new = 1 if self._arguments["use_cache"] else None
        inputs = self._model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=new, **self._arguments
        )
        self._take(self._model(**inputs, return_dict=True))

    def _take(self, outputs: Any) -> None:
        self.logits: Tensor = outputs.logits[:, -1].to(self._ids.device, torch.float32, copy=True)
        self._arguments = self._model._update_model_kwargs_for_generation(
            outputs, self._arguments, is_encoder_decoder=bool(self._network.side)
        )

    def _reorder(self, parents: Tensor) -> None:
        self._ids = self._ids[parents]
        for name in _CACHE_NAMES:
            if (cache := self._arguments.get(name)) is not None:
                if hasattr(self._model, "_reorder_cache"):
                    self._arguments[name] = self._model._reorder_cache(cache, parents)
                else:
                    cache.reorder_cache(parents)


def _hand_back(
    model: object,
    input_ids: Tensor,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **arguments: Any,
) -> tuple[Tensor, GenerationConfig, dict[str, Any]]:
    """As the decoding method of `generate`, this makes it return what it has prepared."""
    return input_ids, generation_config, arguments


def _arguments(sequence: Sequence) -> dict[str, Any]:
    network = sequence.network
    source = prompt_side(sequence.request.inputs)
    arguments = network.placed(sequence.media.tensors)
    if network.side:
        arguments["decoder_input_ids"] = network.tensor([sequence.ids])
        if sequence.media and network.model.main_input_name != "input_ids":
            return arguments
    ids = network.tensor([ids_of(source)])
    if "attention_mask" in network.arguments:
        arguments["attention_mask"] = torch.ones_like(ids)
    if source["type"] == "embeds":
        return arguments | {"inputs_embeds": network.mixed(ids, source["prompt_embeds"])}
    if source["type"] == "token" and "token_type_ids" in source:
        arguments["token_type_ids"] = network.tensor([source["token_type_ids"]])
    return arguments | {"input_ids": ids}
