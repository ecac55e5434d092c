"""Fuzz the path from a batch file's bytes to checked requests. Needs `pip install atheris`.

    python tests/fuzz/fuzz_batch_lines.py "$(mktemp -d)" -max_total_time=120

The first argument is a folder for the corpus. A finding belongs in tests/promptwire/batch.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["promptwire.inputs", "promptwire.batch"]):
    from promptwire.batch._input import InputFile
    from promptwire.batch._records import Record, error_record
    from promptwire.batch._rows import read_row
    from promptwire.batch._runner import Job
    from promptwire.inputs import InputError, Limits, SamplingParams
    from promptwire.inputs._checks.processed import checked_request

DATA = Path(__file__).parents[1] / "data"
LIMITS = Limits(max_image_pixels=10**5, max_token_ids=10**5)
JOB = Job(SamplingParams())


def read(file, data):
    """A file is refused whole, or each of its lines gives a request or one line of error."""
    file.seek(0)
    file.truncate()
    file.write(data)
    file.flush()
    try:
        source = InputFile(file, "the file")
    except InputError:
        return
    lines = list(source.lines())
    assert len({line.number for line in lines}) == source.count
    for line in lines:
        row = read_row(line, JOB, LIMITS)
        if isinstance(row, Record):
            (text,) = row.json.encode().splitlines()
            if "id" in (record := json.loads(text)):
                assert record["id"] == json.loads(line.text.removeprefix("\ufeff"))["id"]
            continue
        try:
            checked_request(row.prompt, "", LIMITS)
        except InputError as error:
            (text,) = error_record(line.number, row.label, error).json.encode().splitlines()
            assert json.loads(text).get("id") == row.label.get("id")


if __name__ == "__main__":
    plain = (DATA / "batch" / "prompts.jsonl").read_bytes()
    seeds = [plain, plain.decode().encode("utf-16"), gzip.compress(plain), *plain.splitlines()]
    for line in (DATA / "json" / "values-v1.jsonl").read_bytes().splitlines():
        if b'"tensor"' not in line:
            bare = json.dumps(json.loads(line)["value"]).encode()
            seeds += [line, bare, b'{"prompt": "Hi", "sampling_params": %s}' % bare]
    for i, seed in enumerate(seeds):
        Path(sys.argv[1], f"seed-{i}").write_bytes(seed)
    with tempfile.TemporaryFile() as scratch:
        atheris.Setup(sys.argv, lambda data: read(scratch, data))
        atheris.Fuzz()
