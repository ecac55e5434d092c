"""Tells from a template's syntax whether it may act on a large count, as at every tenth message.

No short probe shows such a rule. The answer errs towards yes: names are not told apart by scope.
"""

import functools
from collections.abc import Callable, Iterator

from jinja2 import nodes

from promptwire.preprocess._model import template_environment

_OPERATIONS = (nodes.Compare, nodes.Mod, nodes.Div, nodes.FloorDiv, nodes.Sub, nodes.Test)
_LOOKUPS = (nodes.Getitem, nodes.Filter)


@functools.lru_cache(maxsize=16)
def may_count_far(source: str, number_variables: frozenset[str]) -> bool:
    """Whether an operation combines a number above 2 with a value that may count messages.

    `number_variables` are the caller's variables that hold numbers.
    """
    syntax = template_environment().parse(source)
    if not _names(syntax).isdisjoint({"cycle", "cycler"}):
        return True
    flows = list(_flows(syntax))
    counts = {"messages", "loop"}
    for targets, value in flows:
        if isinstance(value, nodes.BinExpr) or value.find(nodes.BinExpr):
            # A value that is computed from itself is a counter.
            counts |= targets & _names(value)
    numbers = set(number_variables)

    def is_count(node: nodes.Node) -> bool:
        return not counts.isdisjoint(_names(node))

    def is_number(node: nodes.Node) -> bool:
        constants = (n.value for n in (node, *node.find_all(nodes.Const)) if type(n) is nodes.Const)
        is_large = any(type(value) is int and value > 2 for value in constants)
        return is_large or not numbers.isdisjoint(_names(node))

    _spread(counts, flows, is_count)
    _spread(numbers, flows, is_number)
    operations = syntax.find_all((*_OPERATIONS, *_LOOKUPS))
    return any(is_number(node) and is_count(node) for node in operations)


def _flows(syntax: nodes.Template) -> Iterator[tuple[set[str], nodes.Node]]:
    """Each expression whose value is given a name, with the names."""
    macros = {macro.name: macro for macro in syntax.find_all(nodes.Macro)}
    for assignment in syntax.find_all(nodes.Assign):
        if not _is_call_of(assignment.node, "namespace"):
            yield _names(assignment.target), assignment.node
    for loop in syntax.find_all(nodes.For):
        if _is_call_of(loop.iter, "range"):
            yield _names(loop.target), loop.iter
    for keyword in syntax.find_all(nodes.Keyword):
        yield {keyword.key}, keyword.value
    for call in syntax.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and (macro := macros.get(call.node.name)):
            yield from (({p.name}, arg) for p, arg in zip(macro.args, call.args, strict=False))


def _spread(
    names: set[str], flows: list[tuple[set[str], nodes.Node]], holds: Callable[[nodes.Node], bool]
) -> None:
    """Add each name that is given a value for which `holds` is true, until none is left."""
    while found := [targets for targets, value in flows if not targets <= names and holds(value)]:
        names.update(*found)


def _names(node: nodes.Node) -> set[str]:
    """The variables and attributes in an expression."""
    found = (node, *node.find_all((nodes.Name, nodes.Getattr, nodes.NSRef)))
    attributes = {n.attr for n in found if isinstance(n, nodes.Getattr | nodes.NSRef)}
    return attributes | {n.name for n in found if isinstance(n, nodes.Name)}


def _is_call_of(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Call) and _names(node.node) == {name}
