import inspect
from typing import TypedDict, Unpack

import pytest

from promptwire import InputError
from promptwire.inputs._values import checks_keywords


class BaseOptions(TypedDict, total=False):
    timeout: float


class Options(BaseOptions, total=False):
    device: "not_imported.Device"  # noqa: F821


@checks_keywords
class Client:
    def __init__(self, model: "not_imported.Model" = None, **options: "Unpack[Options]"):  # noqa: F821
        self.options = options

    @classmethod
    def load(cls, *, timeout=None):
        return cls(timeout=timeout)

    @staticmethod
    def wait(timeout=None):
        return timeout

    def run(self, **options: Unpack[Options]):
        return options

    async def fetch(self, timeout=None):
        return timeout

    def forward(self, model=None, **anything):
        return anything


@pytest.mark.parametrize("call", [Client, Client.load, Client.wait, Client().run])
def test_a_misspelt_keyword_is_refused_with_the_near_name(call):
    with pytest.raises(InputError, match="unknown option 'timout'; did you mean 'timeout'"):
        call(timout=1)


def test_known_keywords_arrive_unchanged():
    assert Client(model="m", device="cpu", timeout=1).options == {"device": "cpu", "timeout": 1}
    assert Client.load(timeout=2).options == {"timeout": 2}
    assert Client().wait(timeout=3) == 3
    assert Client().forward(timout=4) == {"timout": 4}


async def test_a_coroutine_function_stays_one_and_raises_when_it_is_awaited():
    assert inspect.iscoroutinefunction(Client.fetch)
    assert await Client().fetch(timeout=1) == 1
    pending = Client().fetch(timout=1)
    with pytest.raises(InputError, match="did you mean 'timeout'"):
        await pending
