"""A line whose grammar exceeds a limit gets an error record, and the run goes on."""

from promptwire import Bridge, SamplingParams
from promptwire.batch import run_batch
from support.batches import read_lines, write_lines
from support.grammars import TOO_COMPLEX_LATER, chain


def test_a_grammar_past_a_limit_fails_its_line_alone(tiny_model, source, output):
    good = {"choice": ["yes"]}
    bad = [
        {"json": chain(2000)},
        {"json": {"type": "array", "minItems": 10**9}},
        {"regex": "(.{0,100}[a-e]){200}"},
        {"regex": TOO_COMPLEX_LATER},
    ]
    rows = [
        {"prompt": "Hi", "sampling_params": {"structured_outputs": s}} for s in [good, *bad, good]
    ]
    write_lines(source, rows)
    with Bridge(tiny_model, engine="transformers") as bridge:
        run_batch(bridge, source, output, SamplingParams(seed=0, max_tokens=200), progress=False)
    first, *failed, last = read_lines(output)
    assert (first["text"], last["text"]) == ("yes", "yes")
    assert [record["error"]["type"] for record in failed] == ["InputError"] * len(bad)
