"""A session driven by an async generator, whose second turn reacts to the first reply."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator

from promptwire import AsyncBridge, SamplingParams, StreamingInput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def main() -> None:
    replies: defaultdict[int, str] = defaultdict(str)

    async def turns() -> AsyncIterator[StreamingInput]:
        yield StreamingInput("The capital of France is")
        # This line runs only once the loop below has the whole first reply.
        yield StreamingInput(f" The river that runs through{replies[0]} is called the")

    async with AsyncBridge(MODEL) as bridge:
        params = SamplingParams(temperature=0, max_tokens=12, stop=[".", ","])
        async for delta in bridge.generate(turns(), params):
            replies[delta.turn] += delta.text
            print(delta.text, end="\n" if delta.finish_reason else "", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
