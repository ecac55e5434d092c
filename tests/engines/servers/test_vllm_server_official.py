"""The official vLLM's server protocol, which needs an interpreter that has not imported another."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.real_vllm import ENVIRONMENT

pytestmark = pytest.mark.engines

ROOT = Path(__file__).parents[3]
OFFICIAL = ROOT / ".engines" / "vllm-official"


def test_the_official_server_knows_every_field_that_we_send(tmp_path):
    assert (OFFICIAL / "vllm").is_dir(), "run scripts/test-engines --build-only"
    contract = Path(__file__).with_name("official_server_contract.py")
    variables = {
        "PYTHONPATH": str(OFFICIAL),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(tmp_path),
    }
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", contract],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
