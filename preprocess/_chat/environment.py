"""transformers' sandboxed Jinja environment, with the commonest look-ups made quick."""

from functools import cache
from typing import Any

from jinja2 import Environment
from jinja2.runtime import LoopContext
from transformers.utils import chat_template_utils

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "revindex", "revindex0", "length"})


@cache
def environment() -> Environment:
    # The public calls cannot be given a clock, and they copy the whole chat each time.
    own: Environment = chat_template_utils._compile_jinja_template("").environment.overlay()
    sandboxed = own.getattr

    def quick_getattr(value: Any, name: str) -> Any:
        # The sandbox's checks take most of a rendering's time, and always pass for these two.
        kind = type(value)
        if kind is LoopContext and name in _LOOP_COUNTERS:
            return getattr(value, name)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else own.undefined(obj=value, name=name)
        return sandboxed(value, name)

    vars(own)["getattr"] = quick_getattr
    return own
