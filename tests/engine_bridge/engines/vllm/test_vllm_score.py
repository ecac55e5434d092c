"""A cross encoder on real vLLM."""

import pytest

from promptwire.testing.conformance import ScoreConformance
from support.models import CROSS_ENCODER
from support.real_vllm import vllm_bridge

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def bridge():
    with vllm_bridge(CROSS_ENCODER) as bridge:
        yield bridge


class TestConformance(ScoreConformance):
    pass


def test_it_declares_scoring(bridge):
    assert "score" in bridge.capabilities.features


def test_a_pair_may_fill_the_whole_context(bridge):
    (score,) = bridge.score("Which word?", ["word " * 600], truncate="right")
    assert -20 < score < 20
