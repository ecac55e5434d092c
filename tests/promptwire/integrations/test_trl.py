"""Rollouts inside the real GRPOTrainer."""

import runpy
from pathlib import Path
from statistics import mean

import pytest
import torch

from promptwire import Bridge, InputError
from promptwire.integrations.trl import rollout_func
from promptwire.testing import ScriptedEngine

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")]
EXAMPLE = Path(__file__).parents[3] / "examples" / "grpo.py"
PROMPT = [{"role": "user", "content": "Add them."}]
TEMPLATE = """{% for t in tools or [] %}{{ t | tojson }}
{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ {"name": c.function.name,
"arguments": c.function.arguments} | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def trainer_of(model, rollouts, folder, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 8}
    return GRPOTrainer(
        model=model,
        args=GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
            **config | settings,
        ),
        train_dataset=Dataset.from_dict({"prompt": [PROMPT] * 2}),
        reward_funcs=lambda completions, **_: list(range(len(completions))),
        rollout_func=rollouts,
    )


def test_the_examples_reward_rises():
    rewards = runpy.run_path(str(EXAMPLE))["train"]()
    assert mean(rewards[:5]) < 0.3
    assert mean(rewards[-5:]) > 0.7


def test_each_steps_logprobs_are_those_of_the_trainers_current_weights(tiny_model, tmp_path):
    errors = []
    with Bridge(tiny_model, engine="transformers", logprobs_mode="processed") as bridge:
        roll_out = rollout_func(bridge, environment=lambda _: "Again.", sleep=True)

        def checked(prompts, trainer):
            rows = roll_out(prompts, trainer)
            assert rows["completion_ids"][0] != rows["completion_ids"][1]
            prompt, completion = rows["prompt_ids"][0], torch.tensor(rows["completion_ids"][0])
            with torch.no_grad():
                logits = trainer.model(torch.tensor([prompt + completion.tolist()])).logits[0]
            own = (
                (logits[len(prompt) - 1 : -1] / 0.7).log_softmax(-1).gather(1, completion[:, None])
            )
            errors.append((own[:, 0] - torch.tensor(rows["logprobs"][0])).abs().max().item())
            return rows

        settings = {"max_steps": 3, "learning_rate": 0.05, "temperature": 0.7}
        trainer_of(tiny_model, checked, tmp_path, **settings).train()
    assert len(errors) == 3
    assert max(errors) < 1e-3


def test_tool_results_are_in_the_completion_and_off_the_mask(tiny_model, tmp_path):
    calls = [
        '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>',
    ]
    engine = ScriptedEngine([*calls, "Five."])
    with Bridge(tiny_model, engine=engine, chat_template=TEMPLATE) as bridge:
        roll_out = rollout_func(bridge, tools=[add])
        trainer = trainer_of(tiny_model, roll_out, tmp_path, max_completion_length=200)
        rows = roll_out([PROMPT], trainer)
        pairs = list(zip(rows["completion_ids"][0], rows["env_mask"][0], strict=True))
        decode = bridge.preprocessor.decode
        assert decode([token for token, mask in pairs if mask]) == "".join(calls) + "Five."
        assert "tool\n5\n" in decode([token for token, mask in pairs if not mask])
        assert rows["conversations"][0][4]["content"].startswith("TypeError")
        assert [version for version, _ in engine.updates] == ["step-0"]

        trainer.tools = [add]
        with pytest.raises(InputError, match="none to GRPOTrainer"):
            roll_out([PROMPT], trainer)
