"""Any body gives sampling parameters, or an error that can be sent back as JSON.

With atheris installed: python tests/fuzz/fuzz_tgi_request.py -max_total_time=120
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["promptwire"]):
    from promptwire import InputError, UnsupportedError
    from promptwire.engine_bridge import Capabilities
    from promptwire.server._http import HttpError
    from promptwire.server._http.app import parse_body
    from promptwire.tgi import RequestLimits
    from promptwire.tgi._request import PARAMETER_NAMES, read_request
    from promptwire.tgi._sampling import TGI_DEFAULTS, sequence_params

ENGINE = Capabilities(name="any", extra_args=frozenset({"typical_p"}))
KEYS = [*PARAMETER_NAMES, "type", "value", "schema", "name", "$ref"]
ATOMS = [None, True, False, 0, 1, 2, -1, 0.5, 1e308, 5e-324, 2**63, 2**64 - 1, 10**400]
ATOMS += ["", "poet", "json", "regex", "json_schema", "#", "{}", "\ud800", {"\udc00": 1}]
SEEDS = [
    {"inputs": "Hi", "stream": True, "parameters": {"stop": ["."], "seed": 1, "top_p": 0.5}},
    {"inputs": "Hi", "parameters": {"best_of": 2, "temperature": 1.5, "adapter_id": "poet"}},
    {"inputs": "Hi", "parameters": {"grammar": {"type": "json", "value": '{"$ref": "#"}'}}},
    {"inputs": "Hi", "parameters": {"grammar": {"type": "json_schema", "value": {"schema": {}}}}},
]


def tree(data, depth):
    """Well-formed JSON, which byte mutations alone rarely keep."""
    kind = data.ConsumeIntInRange(0, 3 if depth else 1)
    if kind < 2:
        return data.ConsumeUnicode(8) if kind else data.PickValueInList(ATOMS)
    items = [tree(data, depth - 1) for _ in range(data.ConsumeIntInRange(0, 4))]
    return items if kind == 2 else {data.PickValueInList(KEYS): item for item in items}


def check(body):
    try:
        request = read_request(parse_body(body), RequestLimits())
        sequences = sequence_params(request, TGI_DEFAULTS, ENGINE, {"poet": "x"}, max_tokens=8)
    except (InputError, UnsupportedError) as error:
        assert (
            json.loads(HttpError.from_exception(error).response().body)["error_type"]
            == "validation"
        )
        return
    assert len(sequences) == request.parameters.best_of
    assert all(params.lora_adapter in (None, "x") for params in sequences)


def fuzz(data):
    check(data)
    parameters = tree(atheris.FuzzedDataProvider(data), 4)
    check(json.dumps({"inputs": "Hi", "parameters": parameters}).encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for i, seed in enumerate(SEEDS):
            Path(corpus, str(i)).write_text(json.dumps(seed))
        atheris.Setup([*sys.argv, corpus], fuzz)
        atheris.Fuzz()
