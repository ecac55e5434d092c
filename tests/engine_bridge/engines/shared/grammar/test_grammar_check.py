"""No grammar takes more than its share of time, memory or stack."""

import asyncio
import signal
import sys

import pytest
from llguidance import LLMatcher, LLTokenizer

from promptwire import EngineError, InputError, StructuredOutputs, UnsupportedError
from promptwire.engine_bridge._engines.shared.grammar import check, check_grammar, lark_grammar
from promptwire.engine_bridge._engines.shared.grammar import process as process_module
from promptwire.engine_bridge._engines.shared.grammar.trials import TrialQueue
from support.cpu_time import cpu_time
from support.grammars import LINKS, chain
from support.tgi import until

# Each `a?` can be followed by all the later ones, so time and memory grow with the square.
COSTLY = StructuredOutputs(regex="a?" * 30_000)


def word(text):
    return StructuredOutputs(choice=[text])


async def paused(trials):
    """Stop the queue's process, so that its next grammar takes as long as the test likes."""
    await trials.verdict(word("start"))
    child = trials._process._process
    child.send_signal(signal.SIGSTOP)
    return child


@pytest.fixture
def trials():
    trials = TrialQueue(cpu_seconds=2)
    yield trials
    trials._close_process()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(2000), "nested too deeply"),
        (chain(2000, LINKS["properties"]), "nested too deeply"),
        ({"type": "array", "minItems": 10**9}, "minItems may be at most 1,000,000"),
        ({"items": {"minItems": 1e9}}, "minItems may be at most 1,000,000"),
    ],
)
async def test_a_schema_past_a_limit_is_refused_for_any_engine(schema, cause, strict):
    with pytest.raises(InputError, match=f"structured_outputs.json cannot be used: .*{cause}"):
        await check_grammar(StructuredOutputs(json=schema), strict=strict)


async def test_the_sizes_that_the_manual_names_compile():
    keys = {f"key{i}": {"type": "string"} for i in range(1000)}
    for schema in (chain(64, LINKS["properties"]), {"properties": keys}):
        await check_grammar(StructuredOutputs(json=schema))
    await check_grammar(StructuredOutputs(choice=[f"word {i}" for i in range(10_000)]))


async def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(check, "_LONG_TRIALS", TrialQueue(cpu_seconds=0.1))
    with pytest.raises(InputError, match=r"more than 0\.1 s of CPU time"):
        await check_grammar(COSTLY)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
async def test_a_grammar_that_takes_too_much_memory_is_refused(trials, monkeypatch):
    monkeypatch.setattr(process_module, "_MEMORY_MIB", 128)
    assert "more than 128 MiB of memory" in (await trials.verdict(COSTLY)).problem
    assert (await trials.verdict(word("next"))).outcome == "compiled"


async def test_an_unknown_keyword_is_left_to_another_library():
    spec = StructuredOutputs(json={"type": "array", "uniqueItems": True})
    await check_grammar(spec, strict=False)
    with pytest.raises(InputError, match="uniqueItems"):
        await check_grammar(spec)


async def test_only_a_strict_check_needs_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    await check_grammar(COSTLY, strict=False)
    with pytest.raises(UnsupportedError, match=r"\[structured\]"):
        await check_grammar(word("yes"))


async def test_a_schema_that_was_seen_before_costs_under_5_ms():
    spec = StructuredOutputs(json=chain(20, LINKS["properties"]))
    await check_grammar(spec)
    seconds = []
    for _ in range(100):
        # It returns without waiting for anything.
        with cpu_time(seconds), pytest.raises(StopIteration):
            check_grammar(spec).send(None)
    assert sum(seconds) < 100 * 0.005


async def test_one_process_tries_many_grammars(trials):
    await trials.verdict(word("first"))
    first = trials._process
    verdicts = await asyncio.gather(*(trials.verdict(word(str(i))) for i in range(50)))
    assert {verdict.outcome for verdict in verdicts} == {"compiled"}
    assert trials._process is first


async def test_cancelling_kills_the_process_and_spares_the_next_grammar(trials):
    child = await paused(trials)
    running = asyncio.create_task(trials.verdict(word("cancelled")))
    await until(lambda: trials._running)
    waiting = asyncio.create_task(trials.verdict(word("cancelled")))
    running.cancel()
    assert (await waiting).outcome == "compiled"
    assert child.returncode == -signal.SIGKILL


async def test_a_cancel_at_any_turn_of_the_loop_leaves_the_queue_usable(trials):
    for turns in range(8):
        task = asyncio.create_task(trials.verdict(COSTLY))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert (await trials.verdict(word(str(turns)))).outcome == "compiled"


async def test_a_kill_from_outside_is_not_held_against_the_grammar(trials):
    child = await paused(trials)
    running = asyncio.create_task(trials.verdict(word("fine")))
    await until(lambda: trials._running)
    await asyncio.sleep(0.1)
    child.kill()
    with pytest.raises(EngineError, match="try again"):
        await running
    assert (await trials.verdict(word("fine"))).outcome == "compiled"


async def test_an_ordinary_grammar_does_not_wait_for_a_burst_of_costly_ones(trials, monkeypatch):
    monkeypatch.setattr(check, "_LONG_TRIALS", trials)
    await paused(trials)
    specs = [StructuredOutputs(regex=f"{COSTLY.regex}{i}") for i in range(100)]
    burst = [asyncio.create_task(check_grammar(spec)) for spec in specs]
    await asyncio.sleep(0)
    await check_grammar(word("ordinary"))
    assert len(check._SHORT_TRIALS._waiting) > 50
    for task in burst:
        task.cancel()
    await asyncio.wait(burst)


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"lenient": True}}])
def test_json_has_at_most_24_blanks_in_a_row(options):
    grammar = lark_grammar(StructuredOutputs(json={"type": "object"} | options))

    def allows(text):
        matcher = LLMatcher(LLTokenizer("byte"), grammar)
        return matcher.validate_tokens(list(text.encode())) == len(text)

    text = '{"a":[1,{"b":null}],"c":true}'
    for position in (0, 1, 4, 5, 6, 7, 8, 9, 13, 17, 18, 19, 20, len(text)):
        assert not allows(text[:position] + " \n" * 12 + " ")
    assert allows('{"a":' + " " * 24 + '1, "b": "' + " " * 30 + '"}')
