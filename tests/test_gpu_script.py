"""`scripts/test-gpu` must not pass where it has checked no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "test-gpu"


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_names_the_flag_for_the_cpu(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode != 0
    assert "no CUDA GPU" in run.stderr
    assert "--cpu" in run.stderr
