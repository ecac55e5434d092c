import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch

import promptwire

CASES = Path(__file__).with_name("typing_cases.py")
MESSAGES = CASES.with_name("typing_messages.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checker", "cases"),
    [
        (["mypy", "--strict"], CASES),
        (["mypy", "--strict"], MESSAGES),
        (["pyright", "--pythonpath", sys.executable], MESSAGES),
    ],
)
def test_wrong_prompts_fail_to_type_check_and_right_ones_narrow(checker, cases):
    report = subprocess.run(
        [sys.executable, "-m", *checker, str(cases)],
        cwd=cases.parents[2],
        capture_output=True,
        text=True,
        env=os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
    ).stdout
    reported = {int(line) for line in re.findall(rf"{cases.name}:(\d+):(?:\d+ -)? error", report)}
    lines = enumerate(cases.read_text().splitlines(), 1)
    assert reported == {number for number, line in lines if line.endswith("# wrong")}, report


@pytest.mark.parametrize("name", promptwire.inputs.__all__)
def test_type_hints_resolve_in_a_users_module(name):
    value = getattr(promptwire.inputs, name)

    def users_function(argument: value): ...

    has_hints = isinstance(value, type) or type(value) is type(users_function)
    assert "ForwardRef" not in str(typing.get_type_hints(value if has_hints else users_function))


def test_type_hints_are_the_real_classes():
    assert typing.get_type_hints(promptwire.EmbedsInputs)["prompt_embeds"] is torch.Tensor
    assert promptwire.TokensPrompt.__required_keys__ == {"prompt_token_ids"}


def test_checking_and_storing_a_text_prompt_loads_no_heavy_library():
    code = (
        "import sys, promptwire; promptwire.validate_prompt({'prompt': 'Hi'}); "
        "assert promptwire.from_json(promptwire.to_json({'prompt': 'Hi'})) == {'prompt': 'Hi'}; "
        "promptwire.SamplingParams(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "promptwire.inputs" in loaded
    heavy = {"torch", "transformers", "PIL", "vllm", "numpy", "safetensors", "asyncio"}
    assert not heavy & set(loaded)
