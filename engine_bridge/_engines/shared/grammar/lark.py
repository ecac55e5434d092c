"""Writes a constraint in llguidance's Lark syntax, and translates llguidance's errors."""

import json
import re
from collections.abc import Iterable

from promptwire.inputs import InputError, StructuredOutputs


def lark_grammar(spec: StructuredOutputs, added_tokens: Iterable[str] = ()) -> str:
    """The grammar for a constraint, and for a tokenizer that has these added tokens."""
    from llguidance import regex_to_lark

    if spec.json is not None:
        schema = json.loads(spec.json)
        # Without a limit, a small model can write whitespace until its tokens run out.
        schema.setdefault("x-guidance", {"whitespace_pattern": r"[ \t\r\n]{1,24}"})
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
