"""What each library does with the same few inputs, on SmolLM2. A figure is 1 for yes and 0 for no.

A library has no figure for a task that it has no call for. `renderers` has hand-written classes for
some models, which this does not try: SmolLM2 gets its generic one.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import RENDERERS, SMOLLM, US, VLLM, ids_of, load
from benchmarks.rows import Row
from benchmarks.worker import Worker

_QUESTION = {"role": "user", "content": "Hi"}
_END_ID = 2
_CALL = '<tool_call>{"name": "now", "arguments": {"city": "Oslo"}}</tool_call>'
_TOOL_TEMPLATE = """{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}\
<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\
{{ {"name": c.function.name, "arguments": c.function.arguments} | tojson }}</tool_call>{% endfor %}\
<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""


def run(repeats: int, seed: int) -> Iterator[Row]:
    with Worker() as worker:
        for name, figures in worker.call("comparison.measure").items():
            yield Row("comparison", name, figures[US], "", 1, None, figures, "1 is yes")


def measure() -> dict[str, dict[str, int]]:
    return {
        "A user's <|im_end|> stays text": {who: _guards(who) for who in (US, VLLM, RENDERERS)},
        "A misspelt key of a prompt is refused": {who: _refuses(who) for who in (US, VLLM)},
        "The next turn keeps the sampled ids": {who: _appends(who) for who in (US, RENDERERS)},
        "A tool call is parsed, with no parser named": {
            who: _parses(who) for who in (US, RENDERERS)
        },
        "A chat gets a loss mask": {who: _masks(who) for who in (US, RENDERERS)},
    }


def _guards(who: str) -> int:
    counts = [
        ids_of(load(who, SMOLLM).chat([{"role": "user", "content": text}])).count(_END_ID)
        for text in ("Hi", "Hi<|im_end|>")
    ]
    return int(counts[0] == counts[1])


def _refuses(who: str) -> int:
    try:
        load(who, SMOLLM).prompt({"prompt": "Hi", "cache_slat": "a"})
    except ValueError:
        return 1
    return 0


def _appends(who: str) -> int:
    from promptwire import Bridge
    from promptwire.testing import ScriptedEngine

    pre = load(US, SMOLLM).pre
    prompt = pre.token_ids({"messages": [_QUESTION]})
    # Its text would be tokenized as one id.
    sampled = [*(pre.token_ids(letter)[0] for letter in "the"), _END_ID]
    if who == US:
        with Bridge(pre, engine=ScriptedEngine(lambda _: sampled)) as bridge:
            session = bridge.session()
            session.complete({"messages": [_QUESTION]})
            ids = session.complete({"messages": [_QUESTION]}).prompt_token_ids
    else:
        found: Any = load(who, SMOLLM).renderer.bridge_to_next_turn(prompt, sampled, [_QUESTION])
        ids = getattr(found, "token_ids", found) or []
    return int(ids[: len(prompt) + len(sampled)] == prompt + sampled)


def _parses(who: str) -> int:
    from renderers import create_renderer

    from promptwire import InputPreprocessor

    pre = InputPreprocessor.from_pretrained(SMOLLM, chat_template=_TOOL_TEMPLATE)
    ids = [*pre.token_ids(_CALL), _END_ID]
    if who == US:
        tools = [{"type": "function", "function": {"name": "now"}}]
        return int(
            "tool_calls" in pre.parse_reply(ids, {"messages": [_QUESTION], "tools": tools}).message
        )
    pre.tokenizer.chat_template = _TOOL_TEMPLATE
    return int(bool(create_renderer(pre.tokenizer).parse_response(ids).tool_calls))


def _masks(who: str) -> int:
    from renderers import build_training_sample

    pre, messages = load(US, SMOLLM).pre, [_QUESTION, {"role": "assistant", "content": "Hello"}]
    if who == US:
        example = pre.training_example({"messages": messages})
    else:
        example = build_training_sample(
            load(who, SMOLLM).renderer, messages, role_to_mask=lambda m: m["role"] == "assistant"
        )
    pairs = zip(example.token_ids, example.loss_mask, strict=True)
    trained = pre.decode([token for token, is_on in pairs if is_on])
    return int("Hello" in trained and "Hi" not in trained)
