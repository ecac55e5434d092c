import sys

import pytest

from support.real_vllm import ENVIRONMENT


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
