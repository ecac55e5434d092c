import pytest

from support.architectures import build, open_bridge


@pytest.fixture(scope="module")
def llama():
    return build("llama")


@pytest.fixture(scope="module")
async def bridge(llama):
    async with open_bridge(llama) as bridge:
        yield bridge
