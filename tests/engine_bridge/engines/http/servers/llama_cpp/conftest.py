import os
from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[6] / ".engines"


@pytest.fixture(scope="session")
def run_llama_cpp(run_server):
    program = ENGINES / "llama-cpp/bin/llama-server"
    weights = ENGINES / "SmolLM2-135M-Instruct-F32.gguf"
    assert program.exists() and weights.exists(), "run scripts/build-llama-cpp first"

    def run(*flags):
        # A float32 cache and plain attention keep its arithmetic close to transformers'.
        exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
        threads = ("--threads", os.environ.get("OMP_NUM_THREADS", "-1"))
        return run_server(
            [program, "-m", weights, "--offline", "--no-ui", *exact, *threads, *flags]
        )

    return run
