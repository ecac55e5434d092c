"""The device that `scripts/test-gpu` runs on, its models, and its report."""

import gc
import importlib.util

import pytest
import random_models
import torch
import transformers

# The module that a test needs, by a part of the test's name.
EXTRAS = {
    "structured": "llguidance",
    "broken_regex": "llguidance",
    "broken_schema": "llguidance",
    "adapter": "peft",
}
MEASUREMENTS = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--cpu", action="store_true", help="run on the CPU, at small sizes")


def pytest_configure(config):
    if not config.getoption("--cpu") and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} finds no CUDA GPU, so nothing was checked. "
            "To run the same tests on the CPU, pass --cpu."
        )
    config.stash[MEASUREMENTS] = []


def pytest_runtest_setup(item):
    for part, module in EXTRAS.items():
        if part in item.name and importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")


def pytest_terminal_summary(terminalreporter, config):
    name = "the CPU" if config.getoption("--cpu") else torch.cuda.get_device_name()
    terminalreporter.section(
        f"on {name}, with torch {torch.__version__} and transformers {transformers.__version__}"
    )
    for line in config.stash[MEASUREMENTS]:
        terminalreporter.line(line)


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cpu" if pytestconfig.getoption("--cpu") else "cuda"


@pytest.fixture(scope="session")
def report(pytestconfig):
    """Adds a line to the summary."""
    return pytestconfig.stash[MEASUREMENTS].append


@pytest.fixture(scope="module", autouse=True)
def free_the_device():
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return random_models.save_llama(tmp_path_factory.mktemp("llama"))
