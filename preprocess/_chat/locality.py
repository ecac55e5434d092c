"""Proof, from a template's syntax, that what it prints for a message depends on no other."""

from jinja2 import nodes

_STATEFUL = frozenset({"namespace", "cycler", "joiner", "self"})


def is_local(template: nodes.Template) -> bool:
    """Whether a message's text depends only on itself, on being first or last, and on the first.

    A session can then leave the middle of a long chat out of each rendering. Anything that is
    not plainly so counts as not local.
    """
    loops = [
        node for node in template.body if isinstance(node, nodes.For) and _is(node.iter, "messages")
    ]
    if len(loops) != 1 or loops[0].test is not None or loops[0].recursive:
        return False
    allowed = {id(loops[0].iter)}
    for item in template.find_all(nodes.Getitem):
        if _is(item.node, "messages") and isinstance(item.arg, nodes.Const) and item.arg.value == 0:
            allowed.add(id(item.node))
    for attribute in template.find_all(nodes.Getattr):
        if _is(attribute.node, "loop") and attribute.attr in ("first", "last"):
            allowed.add(id(attribute.node))
    return not any(template.find_all((nodes.NSRef, nodes.Break))) and all(
        id(name) in allowed
        for name in template.find_all(nodes.Name)
        if name.name in ("messages", "loop") or name.name in _STATEFUL
    )


def _is(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name
