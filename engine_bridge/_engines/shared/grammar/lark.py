"""Writes a constraint in llguidance's Lark syntax, and translates llguidance's errors."""

import functools
import json
import re
from collections.abc import Iterable

from promptwire.inputs import InputError, StructuredOutputs

# Without a limit, a small model can write whitespace until its tokens run out.
_MAX_BLANKS = 24
_BLANK = r"[ \t\r\n]"
_LAYOUT_OPTIONS = {"whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator"}
# llguidance 1.7 allocates for each required item, and a server may run it even if we do not.
_MAX_MIN_ITEMS = 1_000_000


def lark_grammar(spec: StructuredOutputs, added_tokens: Iterable[str] = ()) -> str:
    """The grammar for a constraint, and for a tokenizer that has these added tokens."""
    from llguidance import regex_to_lark

    if spec.json is not None:
        schema = json.loads(spec.json, object_hook=_check_min_items)
        options = schema.setdefault("x-guidance", {})
        if isinstance(options, dict) and _LAYOUT_OPTIONS.isdisjoint(options):
            options.update(_limited_whitespace())
        rule = f"%json {json.dumps(schema)}"
    elif spec.regex is not None:
        rule = f"/{regex_to_lark(spec.regex, 'dw')}/"  # \d and \w are ASCII, as on vLLM
    else:
        texts = (json.dumps(choice, ensure_ascii=False) for choice in spec.choice or ())
        rule = "TEXT\nTEXT: " + " | ".join(texts).replace("\x7f", r"\u007f")
    # Where the text is forced, llguidance allows only the tokenizer's own ids for it.
    # If that text spells a special token, the grammar then refuses the token's id.
    plain = rule.replace("\\", "")
    spelt = any(token in plain for token in added_tokens)
    return f"%llguidance {json.dumps({'no_forcing': spelt})}\nstart: {rule}"


def grammar_error(spec: StructuredOutputs, problem: str) -> InputError:
    """The error for a constraint, without llguidance's parser state and positions."""
    kind = next(name for name, value in vars(spec).items() if value is not None)
    cause = re.split(r"<state>|\n *\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", problem))[0]
    cause = " ".join(cause.replace("NoExtensionBias", "no text can match it").split())
    return InputError(f"structured_outputs.{kind} cannot be used: {cause[:400]}")


def _check_min_items(node: dict[str, object]) -> dict[str, object]:
    if isinstance(count := node.get("minItems"), int | float) and count > _MAX_MIN_ITEMS:
        raise InputError(
            f"structured_outputs.json cannot be used: minItems may be at most {_MAX_MIN_ITEMS:,}"
        )
    return node


@functools.cache
def _limited_whitespace() -> dict[str, str | bool]:
    """The options with which the installed llguidance limits the blanks in a row."""
    from llguidance import LLMatcher, LLTokenizer

    probe = 'start: %json {"type": "array", "x-guidance": {"whitespace_pattern": " "}}'
    if LLMatcher(LLTokenizer("byte"), probe, log_level=0).validate_tokens(list(b"[  ")) < 3:
        return {"whitespace_pattern": f"{_BLANK}{{1,{_MAX_BLANKS}}}"}
    # llguidance 1.7 lets the pattern repeat. Only as part of a separator are blanks counted.
    blanks = f"{_BLANK}{{0,{_MAX_BLANKS}}}"
    return {
        "whitespace_flexible": False,
        "item_separator": f",{blanks}",
        "key_separator": f":{blanks}",
    }
