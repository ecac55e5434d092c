"""The contracts with the official vLLM, which start no engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.real_vllm import ENVIRONMENT

pytestmark = pytest.mark.engines

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
OFFICIAL = ROOT / ".engines" / "vllm-official"
CONTRACTS = (
    HERE / "official_vllm_contract.py",
    HERE.parent / "http/servers/vllm/official_server_contract.py",
)


def test_the_official_vllm_and_its_server_take_our_requests_as_we_mean_them(tmp_path):
    """They need an interpreter that has not imported another vLLM."""
    assert (OFFICIAL / "vllm").is_dir(), "run scripts/test-engines --build-only"
    path = os.pathsep.join(filter(None, [str(OFFICIAL), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *CONTRACTS],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
