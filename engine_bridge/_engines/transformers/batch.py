"""Sequences that go through the model together."""

from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from promptwire.engine_bridge._engines.transformers.encoder import Encoded
from promptwire.engine_bridge._engines.transformers.kv import BatchCache, States, cut
from promptwire.engine_bridge._engines.transformers.sequence import Sequence, sample
from promptwire.inputs import EMBEDDING_ID, ids_of, prompt_side

PREFILL_TOKENS = 512
"""The most prompt tokens in one call, so that a long prompt holds the others up only briefly."""

_FREE_PADDING = 4096  # positions of a joined cache that may be padding, however few are not


def can_batch(sequence: Sequence) -> bool:
    """Whether its reply needs nothing but ids, positions and KV states once its prompt is read."""
    network, extra = sequence.network, sequence.extra
    if not network.batches or extra.get("num_beams", 1) > 1 or not extra.get("use_cache", True):
        return False
    if "token_type_ids" in prompt_side(sequence.request.inputs):
        return False
    if network.side:
        # Whisper's encoder gives every clip one length, so it needs no mask.
        return not sequence.media or network.model.config.model_type == "whisper"
    return sequence.media.is_self_contained


class Batch:
    """Rows that end in the same column, with padding on the left.

    Each step reads the next columns. The step that reads the last one samples a new column.
    """

    def __init__(self, sequences: list[Sequence], known: list[tuple[int, States]]) -> None:
        """`known` has each row's cached length, and states that start with those positions."""
        self.sequences = sequences
        self.network = sequences[0].network
        self.width = max(len(sequence.ids) for sequence in sequences)
        rows = list(zip(self._padding(), known, strict=True))
        # A row that is known further reads some columns again, which leaves no gap in any row.
        self.done = min(padding + length for padding, (length, _) in rows)
        self._cache = BatchCache(self.network.new_cache())
        self._cache.fill(
            [
                (1, cut(states, 0, 0, self.done - padding) if self.done > padding else {})
                for padding, (_, states) in rows
            ]
        )
        self._encoded: Encoded | None = None
        self._lengths = [len(sequence.ids) for sequence in sequences]

    @property
    def unread(self) -> int:
        """The columns to read before the next sample."""
        return self.width - self.done

    @property
    def decoding(self) -> bool:
        return self.unread == 1 and all(sequence.started for sequence in self.sequences)

    def step(self) -> None:
        network, first = self.network, self.sequences[0]
        start = self.done
        end = min(self.width, start + max(1, PREFILL_TOKENS // len(self.sequences)))
        arguments: dict[str, Any] = {network.cache_name: self._cache.cache}
        if network.side:
            self._encoded = encoded = self._encoded or Encoded(self.sequences)
            arguments = encoded.arguments()
            arguments[network.cache_name] = EncoderDecoderCache(self._cache.cache, encoded.cache)
        elif start < first.media.end:
            # The model places all its media at once. Such a prompt has a batch to itself.
            end = first.prompt_length
            arguments |= network.placed(first.media.after(start))
        arguments |= self._columns(start, end)
        if "logits_to_keep" in network.arguments:
            arguments["logits_to_keep"] = 0 if first.needs_prompt_logits else 1
        logits = network.model(**arguments, use_cache=True, return_dict=True).logits
        self.done = end
        if first.needs_prompt_logits:
            first.record_prompt(start, logits[0])
        if end == self.width:
            sample(self.sequences, logits[:, -1])
            self.width += 1
            self._lengths = [length + 1 for length in self._lengths]

    def _columns(self, start: int, end: int) -> dict[str, Tensor]:
        network, first = self.network, self.sequences[0]
        paddings = [self.width - length for length in self._lengths]
        rows = [
            [0] * (min(padding, end) - start)
            + sequence.ids[max(0, start - padding) : max(0, end - padding)]
            for sequence, padding in zip(self.sequences, paddings, strict=True)
        ]
        ids = network.tensor(rows)
        offsets = torch.arange(end, device=network.device) - network.tensor(paddings)[:, None]
        arguments = {"attention_mask": (offsets >= 0).long()}
        if first.inputs["type"] == "embeds" and EMBEDDING_ID in rows[0]:
            arguments["inputs_embeds"] = network.mixed(ids, first.inputs["prompt_embeds"][start:])
        else:
            arguments["input_ids"] = ids
        if network.takes_positions:
            arguments["position_ids"] = self._positions(offsets[:, start:].clamp(min=0))
        return {network.side + name: value for name, value in arguments.items()}

    def _positions(self, offsets: Tensor) -> Tensor:
        rows = []
        for row, sequence in enumerate(self.sequences):
            if sequence.own_positions is None:
                return offsets
            # The reply counts on from the prompt's last position.
            inside = offsets[row].clamp(max=sequence.prompt_length - 1)
            rows.append(sequence.own_positions[..., inside] + offsets[row] - inside)
        return torch.cat(rows, dim=-2)

    def states_of(self, sequence: Sequence) -> States:
        """A view of what has been computed for one row, which may be nothing."""
        row = self.sequences.index(sequence)
        padding = self.width - self._lengths[row]
        return cut(self._cache.states(), row, padding, self.done) if self.done > padding else {}

    def drop_ended(self) -> None:
        live = [row for row, sequence in enumerate(self.sequences) if not sequence.ended]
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
            if self._encoded is not None:
                self._encoded.keep(rows)

    def can_join(self, other: "Batch") -> bool:
        if not (self.decoding and other.decoding and self.network is other.network):
            return False
        if self.sequences[0].suspect or other.sequences[0].suspect:
            return False
        if not self.network.pads and self.width != other.width:
            return False
        lengths = self._lengths + other._lengths
        return max(lengths) * len(lengths) <= 2 * sum(lengths) + _FREE_PADDING

    def join(self, other: "Batch") -> None:
        parts = [(len(batch.sequences), batch._cache.states()) for batch in (self, other)]
        self._cache.fill(parts)
        if self._encoded is not None and other._encoded is not None:
            self._encoded.join(other._encoded)
        self.sequences = self.sequences + other.sequences
        self._lengths += other._lengths
        self.width = max(self.width, other.width)
        self.done = self.width - 1

    def _padding(self) -> list[int]:
        return [self.width - len(sequence.ids) for sequence in self.sequences]


def prefill_batches(known: dict[Sequence, tuple[int, States]]) -> list[list[Sequence]]:
    """Group new sequences that have about as much to read, so that little of it is padding."""

    def work(sequence: Sequence) -> int:
        if sequence.network.side:
            return len(sequence.ids) + len(ids_of(prompt_side(sequence.request.inputs)))
        return len(sequence.ids) - known[sequence][0]

    groups: list[list[Sequence]] = []
    open_groups: dict[object, list[Sequence]] = {}
    for sequence in sorted(known, key=work):
        network, length = sequence.network, len(sequence.ids)
        alone = (
            sequence.suspect
            or sequence.needs_prompt_logits
            or sequence.inputs["type"] == "embeds"
            or known[sequence][0] < sequence.media.end
            or (network.side and sequence.media)
        )
        # Beside a row with more to read, one with media would read its placeholders as text.
        exact = work(sequence) if sequence.media else None
        kind = sequence if alone else (network, None if network.pads else length, exact)
        group = open_groups.get(kind, [])
        real = sum(map(work, group)) + work(sequence)
        padded = (len(group) + 1) * work(sequence)
        lengths = [length, *(len(member.ids) for member in group)]
        if (
            group
            and padded <= min(1.25 * real + 32, 2 * PREFILL_TOKENS)
            and max(lengths) * len(lengths) <= 2 * sum(lengths) + _FREE_PADDING
        ):
            group.append(sequence)
        else:
            open_groups[kind] = [sequence]
            groups.append(open_groups[kind])
    return groups
