"""Collect training data from a tool-using agent that is written against OpenAI's client.

    python examples/agent_trajectories.py [--model MODEL] [--engine ENGINE] [--agents N]

`run_agent` knows nothing of promptwire, and sends its whole history at each turn. The server
matches that history to the ids that the model sampled. It needs the `serve` extra and `openai`.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from openai import OpenAI
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

from promptwire import Bridge
from promptwire.server import Trajectory, serve

QUESTION = "What is 1234 times 5678? Use the tool."
ANSWER = "7006652"
MULTIPLY: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiply two integers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}


def multiply(arguments: str) -> str:
    try:
        factors = json.loads(arguments)
        return str(int(factors["a"]) * int(factors["b"]))
    except (ValueError, KeyError, TypeError):
        return "Error: give the integers a and b."


def run_agent(client: OpenAI, max_turns: int = 4) -> None:
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": QUESTION}]
    for _ in range(max_turns):
        response = client.chat.completions.create(
            model="policy", messages=messages, tools=[MULTIPLY], max_tokens=256
        )
        message = response.choices[0].message
        if not message.tool_calls:
            return
        messages.append(cast(ChatCompletionMessageParam, message.to_dict()))
        for call in message.tool_calls:
            result = multiply(call.function.arguments if call.type == "function" else "")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def collect(bridge: Bridge, agents: int) -> list[Trajectory]:
    """Run that many agents at once, and return a trajectory for each."""
    with (
        serve(bridge, record=True) as server,
        OpenAI(base_url=server.url, api_key="unused") as client,
        ThreadPoolExecutor(agents) as pool,
    ):
        list(pool.map(run_agent, [client] * agents))
        return server.trajectories()


def reward(trajectory: Trajectory) -> float:
    return float(ANSWER in trajectory.messages[-1]["content"].replace(",", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--agents", type=int, default=4)
    options = parser.parse_args()
    with Bridge(options.model, engine=options.engine) as bridge:
        for trajectory in collect(bridge, options.agents):
            (example,) = trajectory.training_examples()
            print(f"reward {reward(trajectory)}, {len(trajectory.messages)} messages, {example}")


if __name__ == "__main__":
    main()
