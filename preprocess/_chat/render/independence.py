"""Checks from a template's syntax that it renders each message independently of the others."""

from jinja2 import nodes

_STATEFUL = frozenset({"namespace", "cycler", "joiner", "self"})


def renders_messages_independently(template: nodes.Template) -> bool:
    """Whether a message's text depends only on it, on `messages[0]` and on being first or last.

    A session can then leave the middle of a long chat out of each rendering. The answer is false
    for any template where the syntax does not prove it.
    """
    loops = [
        node
        for node in template.body
        if isinstance(node, nodes.For) and _is_name(node.iter, "messages")
    ]
    if len(loops) != 1 or loops[0].test is not None or loops[0].recursive:
        return False
    allowed = {id(loops[0].iter)}
    for item in template.find_all(nodes.Getitem):
        if (
            _is_name(item.node, "messages")
            and isinstance(item.arg, nodes.Const)
            and item.arg.value == 0
        ):
            allowed.add(id(item.node))
    for attribute in template.find_all(nodes.Getattr):
        if _is_name(attribute.node, "loop") and attribute.attr in ("first", "last"):
            allowed.add(id(attribute.node))
    return not any(template.find_all((nodes.NSRef, nodes.Break))) and all(
        id(name) in allowed
        for name in template.find_all(nodes.Name)
        if name.name in ("messages", "loop") or name.name in _STATEFUL
    )


def _is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name
