"""Fine-tune a model on the assistant's replies of a few chats.

    python examples/sft.py [--model MODEL] [--steps N] [--learning-rate RATE]

The model's own chat template is used as it is. It needs no `{% generation %}` markers.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, repeat

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM

from promptwire import ChatPrompt, InputPreprocessor, TrainingExample, collate

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
CHATS: list[ChatPrompt] = [
    {
        "messages": [
            {"role": "user", "content": f"What is the capital of {country}?"},
            {"role": "assistant", "content": f"Arr, that be {capital}!"},
            {"role": "user", "content": "Are you sure?"},
            {"role": "assistant", "content": f"Aye, {capital}."},
        ]
    }
    for country, capital in CAPITALS.items()
]


class Examples(Dataset[TrainingExample]):
    """Makes each example when it is asked for, so DataLoader workers can share the work."""

    def __init__(self, preprocessor: InputPreprocessor, chats: list[ChatPrompt]) -> None:
        self.preprocessor, self.chats = preprocessor, chats

    def __len__(self) -> int:
        return len(self.chats)

    def __getitem__(self, index: int) -> TrainingExample:
        return self.preprocessor.training_example(self.chats[index])


def train(name: str, steps: int, learning_rate: float) -> Iterator[float]:
    """Yield the loss of each step."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    examples = Examples(InputPreprocessor.from_pretrained(name), CHATS)
    # Padding is masked out, so any text token will do.
    loader = DataLoader(examples, 2, shuffle=True, collate_fn=partial(collate, pad_token_id=0))
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a model on a few chats.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    for step, loss in enumerate(train(arguments.model, arguments.steps, arguments.learning_rate)):
        print(f"step {step + 1}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
