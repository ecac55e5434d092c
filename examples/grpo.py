"""Train a tiny random model with TRL's GRPO, on rollouts of two turns from a bridge.

    pip install ".[trl]" && python examples/grpo.py

The task is to say the colour that the user names. After a wrong reply, the user asks once more.
"""

import tempfile
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from promptwire import Bridge, SamplingParams
from promptwire.integrations.trl import rollout_func

COLOURS = ["red", "green", "blue", "yellow"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_tiny_model(folder: str) -> None:
    special = ["<end>", "<pad>", "<unk>", "<user>", "<assistant>"]
    words = [*special, "say", "no", *COLOURS]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        eos_token_id=0,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def is_right(messages: list[dict[str, Any]]) -> bool:
    return bool(messages[-1]["content"].strip() == messages[0]["content"].split()[-1])


def ask_again(messages: list[dict[str, Any]]) -> str | None:
    return None if is_right(messages) else f"no {messages[0]['content']}"


def reward(conversations: list[list[dict[str, Any]]], **_: object) -> list[float | None]:
    """1 for the right colour at once, and 0.5 at the second try."""
    return [2 * is_right(messages) / len(messages) for messages in conversations]


def train(steps: int = 60) -> list[float]:
    """The mean reward at each step."""
    set_seed(0)
    prompts = [[{"role": "user", "content": f"say {colour}"}] for colour in COLOURS]
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        config = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=3e-3,
            num_generations=8,
            per_device_train_batch_size=32,
            max_completion_length=16,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
        )
        with Bridge(folder, engine="transformers", logprobs_mode="processed") as bridge:
            one_word = SamplingParams(max_tokens=1)
            trainer = GRPOTrainer(
                model=folder,
                args=config,
                train_dataset=Dataset.from_dict({"prompt": prompts}),
                reward_funcs=reward,
                rollout_func=rollout_func(
                    bridge, environment=ask_again, max_turns=2, params=one_word
                ),
            )
            trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    rewards = train()
    print(f"The mean reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}.")
