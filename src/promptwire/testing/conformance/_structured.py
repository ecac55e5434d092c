"""Tests of structured output."""

import json
import re

from promptwire.engine_bridge import Bridge
from promptwire.testing.conformance._suite import PROMPT, Suite, greedy, refused_unless_declared

_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


class StructuredOutputTests(Suite):
    def test_structured_replies_have_their_forms_and_then_end(self, bridge: Bridge) -> None:
        pattern, choices = r"[0-9]{2}-[A-C]{2}", ["a lizard", "a lighthouse (a.k.a. a beacon)"]
        forms = [{"json": _SCHEMA}, {"regex": pattern}, {"choice": choices}]
        each = [greedy(bridge, 40, structured_outputs=form) for form in forms]
        with refused_unless_declared(bridge, "structured_outputs"):
            results = bridge.complete_batch([PROMPT] * 3, each)
            assert [result.finish_reason for result in results] == ["stop"] * 3
            record = json.loads(results[0].text)
            assert record.keys() == {"city", "big"}
            assert record["city"] in ("Paris", "Rome")
            assert isinstance(record["big"], bool)
            assert re.fullmatch(pattern, results[1].text)
            assert results[2].text in choices
