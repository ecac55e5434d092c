"""Compiles a template in the sandbox of `apply_chat_template`, with limits on its work.

The sandbox keeps a template from Python's internals, but not from looping or printing without end.
So each loop, macro and assignment is rewritten to charge a budget that belongs to one rendering.
"""

from collections.abc import Iterator, Mapping, Sized
from functools import cache, cached_property
from itertools import islice
from typing import cast

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from promptwire.inputs import InputError
from promptwire.preprocess._model import template_environment

# Every rendering may use this much. A chat that is itself large gets more.
_STEPS = 2**20
_LENGTH = 2**22
_MAX_INT_BITS = 2**14
# None of these is an identifier, so no template can name one.
_BUDGET, _COUNT_STEPS, _CHECK_LENGTH = "render budget", "count steps", "check length"


class RenderLimitError(InputError):
    """The template did more work than any chat of this size needs."""


class _Budget:
    def __init__(self, variables: Mapping[str, object]) -> None:
        self._variables = variables
        self._steps = 0

    def count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _STEPS and self._steps > self._most_steps:
            raise RenderLimitError(
                f"the chat template takes more than {self._most_steps:,} steps for this chat"
            )

    def check_length(self, length: int) -> None:
        if length > _LENGTH and length > (most := _LENGTH + 8 * self._chat_size):
            raise RenderLimitError(
                f"the chat template makes more than {most:,} characters of this chat"
            )

    @cached_property
    def _chat_size(self) -> int:
        return len(repr(self._variables))

    @cached_property
    def _most_steps(self) -> int:
        # Many templates look through all the messages again for each one.
        return _STEPS + self._chat_size + 4 * len(cast(Sized, self._variables["messages"])) ** 2


@cache
def environment() -> SandboxedEnvironment:
    """Our own copy of the environment of transformers."""
    sandbox = cast(SandboxedEnvironment, template_environment().overlay())
    sandbox.filters = {**sandbox.filters, _COUNT_STEPS: _count_steps, _CHECK_LENGTH: _check_length}
    sandbox.intercepted_binops = frozenset({"*", "**"})
    is_safe, verdicts = sandbox.is_safe_attribute, dict[tuple[type, str], bool]()

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        # Jinja's verdict depends only on the type and the name, and takes most of a rendering.
        if (key := (type(owner), name)) not in verdicts:
            if len(verdicts) > 4096:
                return is_safe(owner, name, value)
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    vars(sandbox).update(is_safe_attribute=is_safe_attribute, call_binop=_multiply)
    return sandbox


def compile_with_limits(syntax: nodes.Template) -> Template:
    """Compile a template that `environment` parsed. This changes `syntax`."""
    for node in list(syntax.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, _COUNT_STEPS)
        if isinstance(node, nodes.Macro) or (isinstance(node, nodes.For) and node.recursive):
            # A call takes about as long as this many turns of a loop.
            turns = _filtered(nodes.Const("x" * 8, lineno=node.lineno), _COUNT_STEPS)
            node.body.insert(0, nodes.ExprStmt(turns, lineno=node.lineno))
        if isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef):
            node.node = _filtered(node.node, _CHECK_LENGTH)
    template = environment().from_string(syntax)
    # Each rendering copies the globals, which is slow for the ChainMap that they come in.
    template.globals = dict(template.globals)
    return template


def render_with_limits(template: Template, variables: Mapping[str, object]) -> str:
    """The text of a template from `compile_with_limits`. `variables` must have `messages`."""
    budget = _Budget(variables)
    pieces = template.root_render_func(template.new_context({**variables, _BUDGET: budget}))
    texts, length = [], 0
    while batch := list(islice(pieces, 64)):
        texts.append("".join(batch))
        length += len(texts[-1])
        budget.check_length(length)
    return "".join(texts)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    operand = cast(nodes.Expr, value)
    return nodes.Filter(operand, name, [], [], None, None, environment=environment())


def _budget(context: Context) -> _Budget:
    return cast(_Budget, context.parent[_BUDGET])


@pass_context
def _count_steps(context: Context, items: object) -> object:
    if isinstance(items, Iterator):
        items = list(items)
    _budget(context).count_steps(1 + len(items) if isinstance(items, Sized) else 1)
    return items


@pass_context
def _check_length(context: Context, value: object) -> object:
    if isinstance(value, str | list):
        _budget(context).check_length(len(value))
    return value


def _multiply(context: Context, operator: str, left: object, right: object) -> object:
    """Apply `*` or `**`, which can make a huge value in one step."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
        if bits > _MAX_INT_BITS:
            raise RenderLimitError("the chat template computes a number that is far too large")
    for items, times in ((left, right), (right, left)):
        if isinstance(items, str | list | tuple) and isinstance(times, int):
            _budget(context).check_length(len(items) * times)
    return environment().binop_table[operator](left, right)
