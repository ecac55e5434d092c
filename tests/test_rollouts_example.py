import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from promptwire import AsyncBridge
from support.models import SMOLLM

EXAMPLE = Path(__file__).parents[1] / "examples" / "rollouts.py"


@pytest.mark.slow
async def test_the_logprobs_of_rollouts_equal_one_forward_pass():
    collect = runpy.run_path(str(EXAMPLE))["collect"]
    async with AsyncBridge(SMOLLM, engine="transformers", dtype="float32") as bridge:
        rollouts = await collect(bridge, 3, max_tokens=10)

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert len({tuple(rollout.token_ids) for rollout in rollouts}) > 1
    for rollout in rollouts:
        ids, mask = torch.tensor(rollout.token_ids), torch.tensor(rollout.sampled_mask)
        with torch.no_grad():
            scores = model(ids[None]).logits[0, :-1].log_softmax(-1)
        expected = scores.gather(1, ids[1:, None])[:, 0] * mask[1:]
        # Two replies, so two runs of sampled ids.
        assert (mask[1:] & ~mask[:-1]).sum() == 2
        torch.testing.assert_close(torch.tensor(rollout.logprobs[1:]), expected, atol=1e-3, rtol=0)
