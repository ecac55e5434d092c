"""A tool loop: the model calls Python functions until it can answer."""

import json
from collections.abc import Callable

from promptwire import Bridge, ChatPrompt, SamplingParams

MODEL = "Qwen/Qwen3-0.6B"
MAX_TURNS = 5


def get_temperature(city: str) -> float:
    """Get the current temperature of a city, in degrees Celsius.

    Args:
        city: The name of the city.
    """
    return {"Oslo": 4.0, "Lisbon": 19.5}[city]


TOOLS: dict[str, Callable[..., object]] = {"get_temperature": get_temperature}


def run_tool(name: str, arguments: dict[str, object]) -> str:
    """A tool's result. The model may get a call wrong, and is then told so."""
    try:
        return json.dumps(TOOLS[name](**arguments))
    except (KeyError, TypeError) as error:
        return f"error: {error!r}"


def answer(bridge: Bridge, question: str) -> str:
    params = SamplingParams(temperature=0, max_tokens=300)
    session = bridge.session()
    chunk: ChatPrompt = {
        "messages": [{"role": "user", "content": question}],
        "tools": list(TOOLS.values()),
        "tool_choice": "required",  # This holds for the first turn only.
        "chat_template_kwargs": {"enable_thinking": False},
    }
    for _ in range(MAX_TURNS):
        result = session.complete(chunk, params)
        assert result.message is not None
        for error in result.parse_errors:
            print(f"not understood ({error.kind}): {error.text!r}")
        results = []
        for call in result.message.get("tool_calls", []):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            output = run_tool(name, arguments)
            print(f"{name}({arguments}) -> {output}")
            results.append({"role": "tool", "tool_call_id": call["id"], "content": output})
        if not results:
            return str(result.message["content"])
        # The session holds the conversation, so only the new messages are sent.
        chunk = {"messages": results}
    raise RuntimeError(f"the model gave no answer in {MAX_TURNS} turns")


def main() -> None:
    with Bridge(MODEL, dtype="float32") as bridge:
        print(answer(bridge, "How warm is it in Lisbon?"))


# vLLM starts its workers by importing this file.
if __name__ == "__main__":
    main()
