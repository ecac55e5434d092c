import os
from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[6] / ".engines"


@pytest.fixture(scope="session")
def run_llama_cpp(run_server, tmp_path_factory):
    program = ENGINES / "llama-cpp/bin/llama-server"
    weights = ENGINES / "SmolLM2-135M-Instruct-F32.gguf"
    assert program.exists() and weights.exists(), "run scripts/build-llama-cpp first"

    def run(*flags, router=False):
        folder = tmp_path_factory.mktemp("models")
        (folder / weights.name).symlink_to(weights)
        model = ("--models-dir", folder) if router else ("-m", weights)
        # A float32 cache and plain attention keep its arithmetic close to transformers'.
        exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
        threads = ("--threads", os.environ.get("OMP_NUM_THREADS", "-1"))
        return run_server(
            [program, *model, "--offline", "--no-ui", *exact, *threads, *flags],
            # A router also lists the models in this cache.
            LLAMA_CACHE=str(tmp_path_factory.mktemp("cache")),
        )

    return run
