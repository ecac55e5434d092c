"""The source of expected values: transformers in float32, without any code of promptwire."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import transformers


class Reference:
    """A model and its tokenizer, loaded through one of transformers' auto classes."""

    def __init__(self, name: str, auto_class: str) -> None:
        self.name = name
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        loader = getattr(transformers, auto_class)
        self.model = loader.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        ends = self.model.generation_config.eos_token_id if self.model.can_generate() else None
        self.end_ids: set[int] = {
            *(ends if isinstance(ends, list) else [ends]),
            self.tokenizer.eos_token_id,
        } - {None}

    @functools.cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.name)

    def encode(self, text: str, *, first: bool = True) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=first))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def embed(self, ids: Sequence[int]) -> torch.Tensor:
        rows: torch.Tensor = self.model.get_input_embeddings()(torch.tensor(ids))
        return rows

    def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
        """`model.generate`'s greedy replies, each up to its end token."""
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts])
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        config = transformers.GenerationConfig(
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=sorted(self.end_ids),
            pad_token_id=0,
        )
        replies = self.model.generate(ids, attention_mask=mask, generation_config=config)
        return [self._up_to_end(reply) for reply in replies[:, width:].tolist()]

    def logits(self, prompt: list[int], replies: Sequence[list[int]]) -> list[torch.Tensor]:
        """For each reply to one prompt, the logits that each of its ids was chosen from."""
        width = max(map(len, replies))
        ids = torch.tensor([prompt + reply + [0] * (width - len(reply)) for reply in replies])
        logits = self.model(input_ids=ids, use_cache=False, logits_to_keep=width + 1).logits
        return [rows[: len(reply)] for rows, reply in zip(logits, replies, strict=True)]

    def logits_after_rows(self, rows: torch.Tensor, reply: list[int]) -> torch.Tensor:
        embeds = torch.cat([rows, self.embed(reply)])
        logits: torch.Tensor = self.model(inputs_embeds=embeds[None], use_cache=False).logits
        return logits[0, len(rows) - 1 : -1]

    def decoder_logits(
        self, prompt: list[int], reply: list[int], **encoder: object
    ) -> torch.Tensor:
        ids = torch.tensor([prompt + reply])
        logits: torch.Tensor = self.model(decoder_input_ids=ids, **encoder).logits
        return logits[0, len(prompt) - 1 : -1]

    def _up_to_end(self, reply: list[int]) -> list[int]:
        end = next((i for i, token in enumerate(reply) if token in self.end_ids), len(reply))
        return reply[: end + 1]


@functools.lru_cache(maxsize=1)
def load_reference(name: str, auto_class: str = "AutoModelForCausalLM") -> Reference:
    return Reference(name, auto_class)
