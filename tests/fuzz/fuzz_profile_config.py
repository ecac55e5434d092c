"""Any settings file gives a profile that survives a dump, or one of promptwire's errors.

With atheris installed: python tests/fuzz/fuzz_profile_config.py -max_total_time=120
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["promptwire", "yaml", "tomllib"]):
    from promptwire import InputError, UnsupportedError
    from promptwire._config.settings import parse_settings
    from promptwire.profiles import FlanT5, Generation

KEYS = [*FlanT5.model_fields, *Generation.model_fields, "format_version"]
SEEDS = [
    "timeout: 1.5e+3\nextras: &a {b: [~, true, 010]}\ngeneration:\n  <<: {top_k: 2}\n  top-p: .5\n",
    'extras: {a: "\\x41\\U00000041", b: !!str 1, c: &c [1], d: *c}\nurl: >\n  text\n',
    '{"format_version": 1, "requirements": ["a>=1; os_name == \'b\'"], "eos_token_id": [1]}',
    "workers_per_resource = 0.5\n[extras]\nday = 2024-01-02\n[generation]\nnum_beams = 0x2\n",
]


def check(data, kind):
    try:
        profile = FlanT5.from_dict(parse_settings(data, kind, "the file"))
    except (InputError, UnsupportedError):
        return
    assert FlanT5.from_json(profile.to_json()) == profile
    with contextlib.suppress(InputError, UnsupportedError):
        profile.bridge_options(device="cpu")


def fuzz(data):
    for kind in ("YAML", "JSON", "TOML"):
        check(data, kind)
    if data:
        # Under a known name, a value gets past the check of names.
        check(f"{KEYS[data[0] % len(KEYS)]}: ".encode() + data[1:], "YAML")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for i, seed in enumerate(SEEDS):
            Path(corpus, str(i)).write_text(seed)
        atheris.Setup([*sys.argv, corpus], fuzz)
        atheris.Fuzz()
