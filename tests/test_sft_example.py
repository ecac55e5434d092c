import runpy
import sys
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "sft.py"


def test_the_loss_falls_on_a_tiny_model(tiny_model, monkeypatch, capsys):
    options = ["--model", tiny_model, "--steps", "12", "--learning-rate", "0.05"]
    monkeypatch.setattr(sys, "argv", ["sft.py", *options])
    with torch.random.fork_rng():
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 12
    assert max(losses[-2:]) < min(losses[:2]) / 2
