import sys

import pytest

from support.real_vllm import ENVIRONMENT, save_tiny_vllm_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_vllm_llama(tmp_path_factory.mktemp("tiny"))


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
