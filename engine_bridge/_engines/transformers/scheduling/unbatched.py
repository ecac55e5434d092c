"""Requests that cannot share model calls, and run with the cache that `generate` would use.

These are beam searches, and requests to models such as Mamba, whose state cannot be sliced or
merged.
"""

from collections.abc import Generator
from inspect import signature

import torch
from transformers import GenerationConfig

from promptwire.engine_bridge._engines.transformers.model import GenerateLoop
from promptwire.engine_bridge._engines.transformers.sampling import BeamSearch, Sequence, sample
from promptwire.engine_bridge._engines.transformers.scheduling.solo import Solo
from promptwire.inputs import UnsupportedError, ids_of, prompt_side


class Unbatched(Solo):
    """One sequence that runs alone, or the `n` sequences that share one beam search."""

    def join(self, other: Sequence) -> bool:
        """Take `other` in if it asks for the same beam search, and return whether it does."""
        if self._has_same_search(other):
            other.beams = self._first.beams
            self.sequences.append(other)
        return other in self.sequences

    def _has_same_search(self, other: Sequence) -> bool:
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

    def _run(self) -> Generator[None, None, None]:
        sequence = self._first
        search = BeamSearch(sequence) if sequence.num_beams > 1 else None
        loop = start_loop(sequence)
        logits = loop.prefill(sequence.prompt_length if sequence.needs_prompt_logits else 1)
        if sequence.needs_prompt_logits:
            sequence.record_prompt(0, logits[0, -sequence.prompt_length :])
        # Keep only a copy of the last position, so that the rest is freed between steps.
        logits = logits[:, -1].clone()
        # After a pause, the reply so far goes through the same steps again.
        for column in zip(*(search.replies if search else [sequence.reply]), strict=True):
            yield
            logits = loop.advance(list(column))[:, -1].clone()
        while search is None:
            sample([sequence], logits)
            yield
            logits = loop.advance(sequence.ids[-1:])[:, -1].clone()
        while search.extend(logits.to(sequence.network.device, torch.float32)):
            yield
            logits = loop.advance(search.last_tokens, search.parents)[:, -1].clone()
        for member in self.sequences:
            member.prompt_logprobs = sequence.prompt_logprobs
            member.prompt_top = sequence.prompt_top
            search.answer(member)


def start_loop(sequence: Sequence, tail: list[int] | None = None) -> GenerateLoop:
    """The loop of `generate` for the sequence's prompt, followed by `tail`."""
    model = sequence.network.model
    config = GenerationConfig(
        max_new_tokens=1 if tail else sequence.request.max_tokens,
        num_beams=sequence.num_beams,
        use_cache=sequence.extra.get("use_cache", True),
        decoder_start_token_id=sequence.ids[0] if sequence.network.is_encoder_decoder else None,
    )
    if sequence.inputs["type"] == "embeds":
        if not config.use_cache:
            raise UnsupportedError("extra_args.use_cache cannot be off for prompt_embeds")
        if "inputs_embeds" not in signature(model.prepare_inputs_for_generation).parameters:
            raise UnsupportedError(f"{type(model).__name__} cannot generate from prompt_embeds")
    return GenerateLoop(
        model, config, _arguments(sequence, sequence.ids[: sequence.prompt_length] + (tail or []))
    )


def _arguments(sequence: Sequence, prompt: list[int]) -> dict[str, object]:
    """The arguments of `generate`, with `prompt` as the decoder's ids."""
    network = sequence.network
    source = prompt_side(sequence.request.inputs)
    arguments = network.to_device(sequence.media.tensors)
    if network.is_encoder_decoder:
        arguments["decoder_input_ids"] = network.tensor([prompt])
        if sequence.media and network.model.main_input_name != "input_ids":
            return arguments
    ids = network.tensor([ids_of(source) if network.is_encoder_decoder else prompt])
    if "attention_mask" in network.arguments:
        arguments["attention_mask"] = torch.ones_like(ids)
    if source["type"] == "embeds":
        return arguments | {"inputs_embeds": network.embed_mixed(ids, source["prompt_embeds"])}
    if source["type"] == "token" and "token_type_ids" in source:
        arguments["token_type_ids"] = network.tensor([source["token_type_ids"]])
    return arguments | {"input_ids": ids}
