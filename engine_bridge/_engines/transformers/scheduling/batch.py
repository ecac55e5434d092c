"""A batch of sequences that share their model calls."""

import copy
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from promptwire.engine_bridge._engines.transformers.cache import BatchCache, States, slice_row
from promptwire.engine_bridge._engines.transformers.sampling import Sequence, sample
from promptwire.engine_bridge._engines.transformers.scheduling.encoder import EncoderBatch
from promptwire.inputs import EMBEDDING_ID, ids_of, prompt_side

PREFILL_TOKENS = 512
"""The most prompt tokens in one model call, so that a long prompt delays others only briefly."""

_FREE_PADDING = 4096  # padded positions that any batch may have


def can_batch(sequence: Sequence) -> bool:
    """Whether decoding this sequence needs only ids, positions and KV states."""
    network = sequence.network
    if not (network.supports_batching and sequence.extra.get("use_cache", True)):
        return False
    if sequence.prompt_length + sequence.request.max_tokens > network.fixed_rope_length:
        return False
    if sequence.num_beams > 1 or "token_type_ids" in prompt_side(sequence.request.inputs):
        return False
    if network.is_encoder_decoder:
        # Whisper's encoder gives every clip one length, so it needs no mask.
        return not sequence.media or network.model.config.model_type == "whisper"
    return sequence.media.is_self_contained


class Batch:
    """Sequences as the rows of one left-padded tensor, so that all end in the same column.

    There are `width` columns, and the first `done` of them are in the KV cache. Each step computes
    the next columns. The step that reaches the last column samples a new one.
    """

    def __init__(self, sequences: list[Sequence], known: list[tuple[int, States]]) -> None:
        """`known` gives each row's cached length, and states that start with those positions."""
        self.sequences = sequences
        self.network = sequences[0].network
        self._lengths = [len(sequence.ids) for sequence in sequences]
        self.width = max(self._lengths)
        rows = list(zip(self._padding(), known, strict=True))
        # A row with a longer cached prefix recomputes some columns, so that no row has a gap.
        self.done = min(padding + length for padding, (length, _) in rows)
        self._cache = BatchCache(self.network.new_cache())
        cached = [slice_row(states, 0, 0, self.done - padding) for padding, (_, states) in rows]
        self._cache.fill([(1, states) for states in cached])
        self._encoder: EncoderBatch | None = None

    @property
    def unread(self) -> int:
        """The number of columns to compute before the next token can be sampled."""
        return self.width - self.done

    @property
    def decoding(self) -> bool:
        """Whether every row is past its prefill."""
        return self.unread == 1 and all(sequence.started for sequence in self.sequences)

    def step(self) -> None:
        first, start = self.sequences[0], self.done
        logits = self.forward(all_logits=first.needs_prompt_logits)
        if first.needs_prompt_logits:
            first.record_prompt(start, logits[0])
        if not self.unread:
            sample(self.sequences, logits[:, -1])
            self.width += 1
            self._lengths = [length + 1 for length in self._lengths]

    def forward(self, *, all_logits: bool) -> Tensor:
        """Compute the next columns, and return the logits of at least the last of them."""
        network, first = self.network, self.sequences[0]
        start = self.done
        end = min(self.width, start + max(1, PREFILL_TOKENS // len(self.sequences)))
        arguments: dict[str, object] = {network.cache_name: self._cache.cache}
        if network.is_encoder_decoder:
            self._encoder = encoder = self._encoder or EncoderBatch(self.sequences)
            arguments = encoder.arguments()
            arguments[network.cache_name] = EncoderDecoderCache(self._cache.cache, encoder.cache)
        elif start < first.media.end:
            # The model inserts all media in one call. Such a prompt is alone in its batch.
            end = first.prompt_length
            arguments |= network.to_device(first.media.arguments_from(start))
        arguments |= self._columns(start, end)
        if "logits_to_keep" in network.arguments:
            arguments["logits_to_keep"] = 0 if all_logits else 1
        logits: Tensor = network.model(**arguments, use_cache=True, return_dict=True).logits
        self.done = end
        return logits

    def branch(self, tails: list[list[int]]) -> "Batch":
        """A new batch in which each tail follows this batch's single row. They have one length."""
        rows = [copy.copy(self.sequences[0]) for _ in tails]
        for row, tail in zip(rows, tails, strict=True):
            row.ids = row.ids + tail
        batch = Batch(rows, [(self.done, self.row_states(0))] * len(rows))
        batch._encoder = self._encoder and self._encoder.repeated(len(rows))
        return batch

    def _columns(self, start: int, end: int) -> dict[str, Tensor]:
        """The model's arguments for the columns from `start` to `end`."""
        network, first = self.network, self.sequences[0]
        paddings = self._padding()
        rows = [
            [0] * (min(padding, end) - start)
            + sequence.ids[max(0, start - padding) : max(0, end - padding)]
            for sequence, padding in zip(self.sequences, paddings, strict=True)
        ]
        ids = network.tensor(rows)
        offsets = torch.arange(end, device=network.device) - network.tensor(paddings)[:, None]
        arguments = {"attention_mask": (offsets >= 0).long()}
        if first.inputs["type"] == "embeds" and EMBEDDING_ID in rows[0]:
            embeds = first.inputs["prompt_embeds"][start:]
            arguments["inputs_embeds"] = network.embed_mixed(ids, embeds)
        else:
            arguments["input_ids"] = ids
        if network.takes_positions:
            arguments["position_ids"] = self._positions(offsets[:, start:].clamp(min=0))
        return {network.decoder_prefix + name: value for name, value in arguments.items()}

    def _positions(self, offsets: Tensor) -> Tensor:
        rows = []
        for row, sequence in enumerate(self.sequences):
            if sequence.custom_positions is None:
                return offsets
            # The reply's positions continue from the prompt's last one.
            inside = offsets[row].clamp(max=sequence.prompt_length - 1)
            rows.append(sequence.custom_positions[..., inside] + offsets[row] - inside)
        return torch.cat(rows, dim=-2)

    def states_of(self, sequence: Sequence) -> States:
        """The KV states that are worth caching."""
        # A sampled token proves that the states hold no NaN, which would spread to others.
        return self.row_states(self.sequences.index(sequence)) if sequence.started else {}

    def row_states(self, row: int) -> States:
        """A view of the KV states computed so far for one row. It may be empty."""
        return slice_row(self._cache.states(), row, self.width - self._lengths[row], self.done)

    def remove(self, sequences: Collection[Sequence]) -> None:
        live = [row for row, sequence in enumerate(self.sequences) if sequence not in sequences]
        if len(live) == len(self.sequences):
            return
        # The last rows fill the gaps, and the others stay where they are.
        last = [row for row in live if row >= len(live)]
        rows = [row if row in live else last.pop() for row in range(len(live))]
        self.sequences = [self.sequences[row] for row in rows]
        self._lengths = [self._lengths[row] for row in rows]
        if rows:
            padding = self.width - max(self._lengths)
            self._cache.keep(rows, min(padding, self.done))
            self.width -= padding
            self.done = max(0, self.done - padding)
            if self._encoder is not None:
                self._encoder.keep(rows)
        else:
            self._free()

    def _free(self) -> None:
        """Let go of the tensors now, as the current round may still refer to this batch."""
        self._cache, self._encoder = BatchCache(self.network.new_cache()), None

    def can_join(self, other: "Batch") -> bool:
        if not (self.decoding and other.decoding and self.network is other.network):
            return False
        if self.sequences[0].isolated or other.sequences[0].isolated:
            return False
        if not self.network.supports_padding and self.width != other.width:
            return False
        return _needs_little_padding(self._lengths + other._lengths)

    def join(self, other: "Batch") -> None:
        """Take over the rows of another batch. Both must be decoding."""
        parts = [(len(batch.sequences), batch._cache.states()) for batch in (self, other)]
        self._cache.fill(parts)
        if self._encoder is not None and other._encoder is not None:
            self._encoder.join(other._encoder)
        self.sequences = self.sequences + other.sequences
        self._lengths += other._lengths
        self.width = max(self.width, other.width)
        self.done = self.width - 1
        other._free()

    def _padding(self) -> list[int]:
        return [self.width - length for length in self._lengths]


def prefill_batches(known: dict[Sequence, tuple[int, States]]) -> list[list[Sequence]]:
    """Group new sequences with prefills of similar length, so that little is padding."""

    def work(sequence: Sequence) -> int:
        if sequence.network.is_encoder_decoder:
            return len(sequence.ids) + len(ids_of(prompt_side(sequence.request.inputs)))
        return len(sequence.ids) - known[sequence][0]

    groups: list[list[Sequence]] = []
    open_groups: dict[object, list[Sequence]] = {}
    for sequence in sorted(known, key=work):
        network, length = sequence.network, len(sequence.ids)
        alone = (
            sequence.isolated
            or sequence.needs_prompt_logits
            or sequence.inputs["type"] == "embeds"
            or known[sequence][0] < sequence.media.end
            or (network.is_encoder_decoder and sequence.media)
        )
        # Next to a longer prefill, a row would recompute its cached placeholders as text.
        exact = work(sequence) if sequence.media else None
        kind = sequence if alone else (network, None if network.supports_padding else length, exact)
        group = open_groups.get(kind, [])
        real = sum(map(work, group)) + work(sequence)
        padded = (len(group) + 1) * work(sequence)
        fits = _needs_little_padding([length, *(len(member.ids) for member in group)])
        if group and fits and padded <= min(1.25 * real + 32, 2 * PREFILL_TOKENS):
            group.append(sequence)
        else:
            open_groups[kind] = [sequence]
            groups.append(open_groups[kind])
    return groups


def _needs_little_padding(lengths: list[int]) -> bool:
    """Whether a cache for rows of these lengths is at most about half padding."""
    return max(lengths) * len(lengths) <= 2 * sum(lengths) + _FREE_PADDING
