"""Collect several multi-turn rollouts at once, from forks of one prefix.

    python examples/rollouts.py [--model MODEL] [--engine ENGINE] [--rollouts N]

Each rollout has what a policy-gradient step needs: the ids that the model saw, a mask of those
that it sampled, their logprobs, and a reward.
"""

import argparse
import asyncio
from dataclasses import dataclass

from promptwire import AsyncBridge, AsyncSession, ChatPrompt, SamplingParams

TASK: ChatPrompt = {
    "messages": [
        {"role": "system", "content": "Answer in one short sentence."},
        {"role": "user", "content": "I will ask about capitals."},
        {"role": "assistant", "content": "Go ahead."},
    ]
}
QUESTION = "What is the capital of Australia?"
ANSWER = "Canberra"


@dataclass(frozen=True)
class Rollout:
    token_ids: list[int]
    sampled_mask: list[bool]
    logprobs: list[float]
    replies: list[str]
    reward: float


def says(text: str) -> ChatPrompt:
    return {"messages": [{"role": "user", "content": text}]}


async def roll_out(prefix: AsyncSession, max_tokens: int) -> Rollout:
    """Ask the question, then give feedback that depends on the reply."""
    async with prefix.fork() as session:
        params = SamplingParams(temperature=1.0, max_tokens=max_tokens)
        first = await session.complete(says(QUESTION), params)
        feedback = "Are you sure?" if ANSWER in first.text else "That is wrong. Try again."
        second = await session.complete(says(feedback), params)
        return Rollout(
            token_ids=session.token_ids,
            sampled_mask=session.sampled_mask,
            logprobs=session.logprobs,
            replies=[first.text, second.text],
            reward=float(ANSWER in second.text),
        )


async def collect(bridge: AsyncBridge, count: int, max_tokens: int = 24) -> list[Rollout]:
    # Each fork, and each of its turns, draws its own noise from this one seed.
    async with bridge.session(seed=0) as prefix:
        # max_tokens=0 fills the cache and samples nothing, so the forks share this work.
        await prefix.complete(TASK, SamplingParams(max_tokens=0))
        return await asyncio.gather(*(roll_out(prefix, max_tokens) for _ in range(count)))


async def main() -> None:
    parser = argparse.ArgumentParser(description="Collect rollouts from forks of one prefix.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rollouts", type=int, default=4)
    arguments = parser.parse_args()

    bridge = AsyncBridge(arguments.model, engine=arguments.engine, logprobs_mode="processed")
    async with bridge:
        for rollout in await collect(bridge, arguments.rollouts):
            print(
                f"reward {rollout.reward:.0f}, "
                f"{sum(rollout.sampled_mask)} of {len(rollout.token_ids)} tokens sampled, "
                f"logprob {sum(rollout.logprobs):.1f}: {rollout.replies}"
            )


if __name__ == "__main__":
    asyncio.run(main())
