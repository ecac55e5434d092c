import sys

import pytest

from support.real_vllm import ENVIRONMENT
from support.tiny import save_tiny_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"max_position_embeddings": 2048, "initializer_range": 0.2}
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), **sizes)


@pytest.fixture(scope="session")
def run_vllm(run_server):
    def run(model, *flags, **environment):
        return run_server(
            [
                *(sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"),
                *("--model", model, "--dtype", "float32", "--enforce-eager", *flags),
            ],
            **ENVIRONMENT | environment,
        )

    return run
