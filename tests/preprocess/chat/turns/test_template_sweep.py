"""Sessions over trl's templates, or over those in the folder that `PROMPTWIRE_TEMPLATES` names."""

import os
from collections import Counter
from pathlib import Path

import pytest

from promptwire import AsyncBridge
from promptwire.testing import ScriptedEngine
from support.chat_templates import WEATHER_TOOL, preprocessor_for, trl_templates
from support.template_judge import TIME_TOOL, Judge, Run, three_turns, tool_turns

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")

FOLDER = os.environ.get("PROMPTWIRE_TEMPLATES")
TEMPLATES = (
    {path.stem: path.read_text(encoding="utf-8") for path in sorted(Path(FOLDER).glob("*.jinja"))}
    if FOLDER
    else trl_templates()
)
# One template for each way of ending a turn or printing a call. The others are marked slow.
QUICK = {"qwen3", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_1", "olmo3_instruct", "phi3"}
QUICK |= {"cohere2", "laguna", "deepseekv3", "mistral_large_4", "smollm2", "idefics3"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    outcomes = {}

    async def run(name):
        if name not in outcomes:
            judge, script = Judge(TEMPLATES[name]), []
            pre = preprocessor_for(judge.tokenizer, tmp_path_factory.mktemp("model"))
            engine = ScriptedEngine(lambda _: script.pop(), chunk_size=999)
            async with AsyncBridge(pre, engine=engine) as bridge:
                outcomes[name] = (
                    await three_turns(Run(judge, bridge, script)),
                    await three_turns(Run(judge, bridge, script), cut_short=True),
                    await three_turns(Run(judge, bridge, script), reasoning=True),
                    await tool_turns(Run(judge, bridge, script, [WEATHER_TOOL]), 1),
                    await tool_turns(Run(judge, bridge, script, [WEATHER_TOOL, TIME_TOOL]), 2),
                )
        return outcomes[name]

    return run


@pytest.mark.parametrize(
    "name",
    [
        name if FOLDER or name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in TEMPLATES
    ],
)
async def test_each_appended_text_is_what_the_template_puts_after_the_reply(sweep, name):
    ended, cut_short, *_ = await sweep(name)
    assert {ended, cut_short} <= {"equal", "other"}


@pytest.mark.slow
@pytest.mark.skipif(bool(FOLDER), reason="the docs count trl's templates")
async def test_the_counts_reach_the_targets_and_are_those_in_the_docs(sweep):
    results = [await sweep(name) for name in TEMPLATES]
    counts = [Counter(column) for column in zip(*results, strict=True)]
    assert len(results) == 108
    assert counts[0]["equal"] >= 50

    page = (Path(__file__).parents[4] / "docs" / "chat-sessions.md").read_text(encoding="utf-8")
    for count in counts:
        row = (count[outcome] for outcome in ("equal", "other", "refused"))
        assert "| {} | {} | {} |".format(*row) in page, counts
