import pytest

from promptwire import Bridge
from promptwire.batch import run_batch
from support.batches import echo_engine


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(pre, source, output):
    """Runs `source` into `output`, on a new bridge each time."""

    def run(params=None, *, engine=None, model=pre, dtype="auto", **options):
        with Bridge(model, engine=engine or echo_engine(), dtype=dtype) as bridge:
            return run_batch(bridge, source, output, params, **{"progress": False} | options)

    return run
