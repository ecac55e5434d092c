"""Checks that replies, as a template renders them, parse back. Run it to measure a folder:

    PYTHONPATH=tests python -m support.reply_sweep [FOLDER ...]

The replies come from `apply_chat_template`, and share no value or code with the parser's probes.
"""

import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

from promptwire import InputError
from promptwire.inputs._checks import checked_request
from promptwire.preprocess import pipeline_of
from support.chat_templates import byte_tokenizer, preprocessor_for, trl_templates, user


def tool(name, **types):
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("write_file", path="string", text="string", mode="integer", append="boolean"),
    tool("plot", points="array", style="object", scale="number"),
    tool("get_time"),
]
THOUGHT, ANSWER = "Let me see: 2 < 3.\nSo it is.", "It is done.\n\n- all of it"
WRITE = ("write_file", {"path": "007", "text": "say(\"hi\", 'you')\n  x[0] < {1}", "mode": 644})
PLOT = ("plot", {"points": [1, 2.5], "style": {"color": "red", "bold": True}, "scale": -0.5})
CASES = {
    "answer": {"content": ANSWER},
    "reasoning": {"content": ANSWER, "reasoning": THOUGHT},
    "call": {"calls": [WRITE]},
    "nested": {"calls": [PLOT]},
    "no arguments": {"calls": [("get_time", {})]},
    "two calls": {"calls": [("write_file", {"path": "a b", "append": False}), PLOT]},
    "text and call": {"content": ANSWER, "calls": [WRITE]},
    "reasoning and call": {"reasoning": THOUGHT, "calls": [WRITE]},
}


def template_with(calls):
    """A template that writes an assistant's calls, which it names `calls`, in this way."""
    return (
        "{{ tools | length if tools }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}<|over|>{% endfor %}"
        + "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )


# Shapes of calls that none of trl's templates has.
OWN_TEMPLATES = {
    "list": template_with("<|use|>{{ calls | tojson }}<|used|>"),
    "name as key": template_with(
        '<|use|>[{% for c in calls %}{"{{ c.name }}": {{ c.arguments | tojson }}}'
        "{{ ', ' if not loop.last }}{% endfor %}]<|used|>"
    ),
    "numbered": template_with(
        "{% for c in calls %}<|use|>fn.{{ c.name }}:{{ loop.index }}<|with|>"
        "{{ c.arguments | tojson }}<|used|>{% endfor %}"
    ),
    "arguments as text": template_with(
        '{% for c in calls %}<|use|>{"tool": "{{ c.name }}", "input": '
        "{{ c.arguments | tojson | tojson }}}<|used|>{% endfor %}"
    ),
    "words": template_with(
        "{% for c in calls %}{{ '\\n' }}Action: {{ c.name }}{{ '\\n' }}Input: "
        "{{ c.arguments | tojson }}{% endfor %}"
    ),
    "escaped xml": template_with(
        '{% for c in calls %}<use tool="{{ c.name }}">{% for k, v in c.arguments.items() %}'
        '<arg name="{{ k }}">{{ (v if v is string else v | tojson) | e }}</arg>{% endfor %}'
        "</use>{% endfor %}"
    ),
    "nested xml": "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<{{ k }}>"
    "{{ xml(x) }}</{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is sequence %}"
    "{% for x in v %}<li>{{ xml(x) }}</li>{% endfor %}{% else %}{{ v | tojson }}{% endif %}"
    "{% endmacro %}"
    + template_with(
        "{% for c in calls %}<|use|>{{ c.name }}<|with|>{{ xml(c.arguments) }}<|used|>{% endfor %}"
    ),
}


class Model:
    """A template with a tokenizer of bytes, and the replies that it would have a model write."""

    def __init__(self, template, folder, *, special=True, variables=None):
        self.tokenizer = byte_tokenizer(template, special=special)
        self.pre = preprocessor_for(self.tokenizer, folder)
        self.variables = variables or {}
        self.chat = {"messages": [user("Go on.")], "tools": TOOLS}
        if variables:
            self.chat["chat_template_kwargs"] = variables

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parser(self, **keys):
        chat, pipeline = self.chat | keys, pipeline_of(self.pre)
        checked = checked_request(chat, "", self.pre.limits)
        return pipeline.chat.reply_parser(self.pre.token_ids(chat), checked, None)

    def render(self, replies):
        options = {"tools": TOOLS, "add_generation_prompt": not replies, **self.variables}
        try:
            return self.tokenizer.apply_chat_template(
                [user("Go on."), *replies], tokenize=False, **options
            )
        except Exception:
            return ""

    def reply(self, content="", reasoning="", calls=()):
        """The ids of a reply, or `None` if no model could write it after the generation prompt."""
        wanted = [reasoning[:5], content[:5], *(name for name, _ in calls)]
        prompt = self.render([])
        for message in _spellings(content, reasoning, calls):
            whole = self.render([message]).partition("Go on.")[2]
            if whole and all(part in whole for part in wanted):
                ids = self._sampled(
                    prompt.partition("Go on.")[2], whole, bool(reasoning), wanted[-1]
                )
                text = self.tokenizer.decode(ids or [])
                return ids if ids and all(part in text for part in wanted) else None
        return None

    def _sampled(self, prompt, whole, has_reasoning, last_part):
        prompt_ids, ids = self.encode(prompt), self.encode(whole)
        start = next((i for i, token in enumerate(prompt_ids) if ids[i] != token), len(prompt_ids))
        unused = self.tokenizer.decode(prompt_ids[start:]).strip()
        if not prompt or (unused and has_reasoning):
            return None
        if unused and not _is_closed(unused):
            return None
        ends = {self.tokenizer.eos_token_id, *pipeline_of(self.pre).chat.end_token_ids}
        last = max(start, len(self.encode(whole[: whole.rindex(last_part)])))
        return ids[start : next((i + 1 for i in range(last, len(ids)) if ids[i] in ends), None)]

    def comes_back(self, content="", reasoning="", calls=()):
        """Whether a reply parses back, whole and streamed. `None` if it cannot be written."""
        if (ids := self.reply(content, reasoning, calls)) is None:
            return None
        parser = self.parser()
        parsed = parser.parse(ids)
        if streamed(parser, [[token] for token in ids]) != (
            parts_of(parsed.message),
            parsed.errors,
        ):
            return False
        got_content, got_reasoning, got_calls = parts_of(parsed.message)
        if parser.format.is_plain:
            # With nothing to parse, the content is the text as it is.
            got_content = got_content.strip()
        if content and calls and not got_content:
            # Some templates write the text before a call as reasoning.
            got_content, got_reasoning = got_reasoning, ""
        made = [(call["function"]["name"], call["function"]["arguments"]) for call in got_calls]
        same_calls = json.dumps(made, sort_keys=True) == json.dumps(list(calls), sort_keys=True)
        return same_calls and (got_content, got_reasoning, parsed.errors) == (
            content,
            reasoning,
            (),
        )


def _is_closed(unused_prompt):
    """Whether a prompt's end, which the rendering lacks, is an empty block and not an open one."""
    return unused_prompt.count("<") > 1 or unused_prompt.startswith("</")


def _spellings(content, reasoning, calls):
    for as_text in (False, True):
        made = [
            {
                "id": f"call0000{i}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given) if as_text else given},
            }
            for i, (name, given) in enumerate(calls)
        ]
        message = {
            "role": "assistant",
            "content": content,
            **({"tool_calls": made} if made else {}),
        }
        if not reasoning:
            yield message
            yield message | {"content": content or None}
        for key in ("reasoning_content", "thinking", "reasoning"):
            yield message | {key: reasoning}


def parts_of(message):
    return message["content"], message.get("reasoning_content", ""), message.get("tool_calls", [])


def streamed(parser, groups, text=None):
    """The joined parts and the errors of a reply whose ids arrive in these groups."""
    stream = parser.stream()
    parts = [*map(stream.add, groups[:-1]), stream.finish(groups[-1] if groups else [], text)]
    content, reasoning = "".join(p.content for p in parts), "".join(p.reasoning for p in parts)
    return (content, reasoning, [call for p in parts for call in p.tool_calls]), stream.errors


def sweep(model):
    """The outcome of each case that the template can write."""
    outcomes = {name: model.comes_back(**case) for name, case in CASES.items()}
    return {name: outcome for name, outcome in outcomes.items() if outcome is not None}


def report(title, templates):
    counts, seconds = {"call": [0, 0], "reasoning": [0, 0]}, []
    for name, template in templates.items():
        with tempfile.TemporaryDirectory() as folder:
            model = Model(template, folder)
            try:
                model.pre.token_ids(model.chat)
            except InputError:
                print(f"  {name}: does not render a chat with tools")
                continue
            start = time.process_time()
            model.parser().stream()
            seconds.append(time.process_time() - start)
            outcomes = sweep(model)
        if failed := [case for case, is_right in outcomes.items() if not is_right]:
            print(f"  {name}: fails {', '.join(failed)}")
        for kind, count in counts.items():
            if any(kind in case for case in outcomes):
                count[0] += not failed
                count[1] += 1
    seconds.sort()
    print(f"{title}: {len(templates)} templates;", end=" ")
    print(*(f"{kind}: {right} of {total};" for kind, (right, total) in counts.items()), end=" ")
    print(f"first parser: median {seconds[len(seconds) // 2]:.3f} s, most {seconds[-1]:.3f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report("trl", trl_templates())
    for folder in sys.argv[1:]:
        paths = sorted(Path(folder).glob("*.jinja"))
        report(folder, {path.stem: path.read_text(encoding="utf-8") for path in paths})
