"""Requests that cannot share model calls, and run with the cache that `generate` would use.

These are beam searches, and requests to models such as Mamba, whose state cannot be sliced or
merged.
"""

from collections.abc import Iterator
from inspect import signature

import torch
from transformers import GenerationConfig

from promptwire.engine_bridge._engines.transformers.model import GenerateLoop
from promptwire.engine_bridge._engines.transformers.sampling import BeamSearch, Sequence, sample
from promptwire.inputs import UnsupportedError, ids_of, prompt_side


class Unbatched:
    """One sequence that runs alone, or the `n` sequences that share one beam search."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequences = [sequence]
        self._first = sequence
        self._steps = self._run()

    def step(self) -> None:
        next(self._steps, None)

    def drop_ended(self) -> None:
        self.sequences = [sequence for sequence in self.sequences if not sequence.ended]

    def serves(self, other: Sequence) -> bool:
        """Whether `other` asks for the same beam search, and so can share this one."""
        ours, theirs = self._first.request, other.request
        return (
            other.num_beams > 1
            and theirs.inputs is ours.inputs
            and other.network is self._first.network
            and theirs.index != ours.index
            and theirs.max_tokens == ours.max_tokens
            and theirs.params.replace(seed=0) == ours.params.replace(seed=0)
            and other.seed == self._first.seed
        )

    def _run(self) -> Iterator[None]:
        """Generate the reply, pausing after each model call."""
        sequence = self._first
        loop = _prepare(sequence)
        logits = loop.prefill(all_logits=sequence.needs_prompt_logits)
        if sequence.needs_prompt_logits:
            sequence.record_prompt(0, logits[0, -sequence.prompt_length :])
        # Keep only a copy of the last position, so that the rest is freed between steps.
        logits = logits[:, -1].clone()
        if sequence.num_beams == 1:
            while True:
                sample([sequence], logits)
                yield
                logits = loop.advance(sequence.ids[-1:])[:, -1].clone()
        search = BeamSearch(sequence)
        while search.extend(logits.to(sequence.network.device, torch.float32)):
            yield
            logits = loop.advance(search.last_tokens, search.parents)[:, -1].clone()
        for member in self.sequences:
            member.prompt_logprobs = sequence.prompt_logprobs
            member.prompt_top = sequence.prompt_top
            search.answer(member)


def _prepare(sequence: Sequence) -> GenerateLoop:
    model = sequence.network.model
    config = GenerationConfig(
        max_new_tokens=sequence.request.max_tokens,
        num_beams=sequence.num_beams,
        use_cache=sequence.extra.get("use_cache", True),
        decoder_start_token_id=sequence.ids[0] if sequence.network.is_encoder_decoder else None,
    )
    if sequence.inputs["type"] == "embeds":
        if not config.use_cache:
            raise UnsupportedError("extra_args.use_cache cannot be off for prompt_embeds")
        if "inputs_embeds" not in signature(model.prepare_inputs_for_generation).parameters:
            raise UnsupportedError(f"{type(model).__name__} cannot generate from prompt_embeds")
    return GenerateLoop(model, config, _arguments(sequence))


def _arguments(sequence: Sequence) -> dict[str, object]:
    """The sequence's prompt as arguments of `generate`."""
    network = sequence.network
    source = prompt_side(sequence.request.inputs)
    arguments = network.to_device(sequence.media.tensors)
    if network.is_encoder_decoder:
        arguments["decoder_input_ids"] = network.tensor([sequence.ids])
        if sequence.media and network.model.main_input_name != "input_ids":
            return arguments
    ids = network.tensor([ids_of(source)])
    if "attention_mask" in network.arguments:
        arguments["attention_mask"] = torch.ones_like(ids)
    if source["type"] == "embeds":
        return arguments | {"inputs_embeds": network.embed_mixed(ids, source["prompt_embeds"])}
    if source["type"] == "token" and "token_type_ids" in source:
        arguments["token_type_ids"] = network.tensor([source["token_type_ids"]])
    return arguments | {"input_ids": ids}
