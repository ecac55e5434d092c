"""Shows in one rendering that content has formed no control token, which spares a masked one.

A copy of the template has a tag on each side of every control token that it prints directly. If
the tagged spans are all the control tokens in the text, then the template wrote each of them.
"""

import secrets
from collections.abc import Mapping, Sequence

from jinja2 import nodes

from promptwire.preprocess._chat.guard import ControlTokens
from promptwire.preprocess._chat.render.jinja_template import JinjaTemplate, Options
from promptwire.preprocess._chat.render.messages import Message

# Random control characters, which content cannot guess and a search finds quickly. The first
# occurs only once, so that text beside a tag cannot be read as a part of it.
_TAG = "\x02" + "".join(chr(14 + secrets.randbelow(14)) for _ in range(14))
# The fields whose text goes straight to the output. The template cannot read that text again, as
# it can that of a macro or a variable, so a tag in it changes nothing else.
_PRINTED_FIELDS: Mapping[type[nodes.Node], tuple[str, ...]] = {
    nodes.Template: ("body",),
    nodes.For: ("body", "else_"),
    nodes.If: ("body", "elif_", "else_"),
    nodes.Output: ("nodes",),
    nodes.Concat: ("nodes",),
    nodes.Add: ("left", "right"),
    nodes.CondExpr: ("expr1", "expr2"),
}


class TaggedTemplate:
    """The tagged copy of a template."""

    def __init__(self, original: JinjaTemplate, controls: ControlTokens) -> None:
        self._controls = controls
        syntax = original.parse()
        assigned = {name.name for name in syntax.find_all(nodes.Name) if name.ctx != "load"}
        self._constants = {
            name: text for name, text in original.special_tokens.items() if name not in assigned
        }
        self._markup = list(filter(controls.needs_mask, _searchable_texts(syntax)))
        self._tag(syntax)
        self._jinja = JinjaTemplate(original.source, original.special_tokens, syntax)

    def applies_to(self, untrusted: str, options: Options) -> bool:
        """False if the content has markup that the template may act on, which a mask would hide."""
        return (
            self._constants.keys().isdisjoint(options.variables)
            and not self._controls.pattern.search(untrusted)
            and not any(text in untrusted for text in self._markup)
        )

    def render(
        self, messages: Sequence[Message], options: Options, generation: bool
    ) -> tuple[str, bool]:
        """The original's text, and whether the template is shown to have written all its tokens."""
        pieces = self._jinja.render(messages, options, generation).split(_TAG)
        text = "".join(pieces)
        return text, self._controls.split(text) == pieces

    def _tag(self, node: nodes.Node) -> nodes.Node:
        if isinstance(node, nodes.Name) and node.name in self._constants:
            value = self._constants[node.name]
            node = nodes.Const(value, lineno=node.lineno, environment=node.environment)
        if isinstance(node, nodes.TemplateData):
            node.data = _TAG.join(self._controls.split(node.data))
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = _TAG.join(self._controls.split(node.value))
        elif not (isinstance(node, nodes.For) and node.recursive):
            for field, child in node.iter_fields(only=_PRINTED_FIELDS.get(type(node), ())):
                if isinstance(child, list):
                    child[:] = map(self._tag, child)
                elif child is not None:
                    setattr(node, field, self._tag(child))
        return node


def _searchable_texts(syntax: nodes.Template) -> set[str]:
    """The strings that the template may look for in content: all that it does not print or join."""
    return {
        child.value
        for parent in syntax.find_all(nodes.Node)
        if not isinstance(parent, nodes.Output | nodes.Concat | nodes.Add)
        for child in parent.iter_child_nodes()
        if isinstance(child, nodes.Const) and isinstance(child.value, str)
    }
