import runpy
from pathlib import Path

from promptwire import Bridge
from promptwire.testing import ScriptedEngine
from support.openai_server import call_text, thinking

EXAMPLE = Path(__file__).parents[3] / "examples" / "agent_trajectories.py"
CALL = thinking("Use it.", call_text(a=1234, b=5678).replace("add", "multiply"))


def test_each_agent_leaves_one_trajectory_of_what_it_sampled(qwen):
    def policy(request):
        has_result = "7006652" in qwen.decode(request.inputs["prompt_token_ids"])
        return "It is 7,006,652." if has_result else CALL

    example = runpy.run_path(str(EXAMPLE))
    with Bridge(qwen, engine=ScriptedEngine(policy)) as bridge:
        trajectories = example["collect"](bridge, 8)
    assert [example["reward"](trajectory) for trajectory in trajectories] == [1.0] * 8
    sampled = qwen.token_ids(f"{CALL}<|im_end|>It is 7,006,652.<|im_end|>")
    assert {sum(t.training_examples()[0].loss_mask) for t in trajectories} == {len(sampled)}
