"""Writes docs/api.md from the docstrings: `.venv/bin/python scripts/api_reference.py`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (
    *("", ".inputs", ".preprocess", ".engine_bridge", ".batch", ".ray", ".evaluation"),
    *(
        ".profiles",
        ".server",
        ".integrations.trl",
        ".integrations.lm_eval",
        ".tgi",
        ".testing",
        ".testing.strategies",
        ".testing.conformance",
    ),
)
OPENING = """# API reference

`scripts/api_reference.py` makes this page from the docstrings. A name is public if a module below
lists it in `__all__`. A name that several modules export is described under the first of them.
"""


def page() -> str:
    blocks, seen = [OPENING.strip()], []
    for suffix in MODULES:
        module = importlib.import_module(f"promptwire{suffix}")
        values = {name: getattr(module, name) for name in module.__all__}
        new = {name: value for name, value in values.items() if (name, id(value)) not in seen}
        seen += [(name, id(value)) for name, value in new.items()]
        if new:
            blocks += [f"## `{module.__name__}`", markdown(inspect.getdoc(module))]
        others = []
        for name, value in new.items():
            if not getattr(value, "__module__", "").startswith("promptwire"):
                others.append(f"`{name}`")
            elif inspect.isclass(value):
                blocks += describe_class(name, value)
            else:
                blocks += describe_function(f"### `{name}`", name, value)
        if others:
            blocks += ["### Type aliases and constants", ", ".join(others)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def describe_class(name: str, cls: type) -> Iterator[str]:
    yield from (f"### `{name}`", markdown(inspect.cleandoc(cls.__doc__ or "")))
    if name.endswith("Conformance"):  # Its methods are tests, which nobody calls.
        return
    # A TypedDict keeps its bases apart. A public base has a section of its own.
    bases = [*cls.__mro__[1:], *getattr(cls, "__orig_bases__", ())]
    ours = [base for base in bases if getattr(base, "__module__", "").startswith("promptwire")]
    owners = [cls, *(base for base in dict.fromkeys(ours) if inspect.isclass(base))]
    attributes, methods = {}, {}
    for owner in owners:
        attributes = dict(fields_of(owner)) | attributes
        for key, member in vars(owner).items():
            if isinstance(member, property) and not key.startswith("_"):
                attributes.setdefault(key, (f"`{key}`", inspect.getdoc(member) or ""))
            elif inspect.isroutine(member) and not key.startswith("_"):
                methods.setdefault(key, getattr(cls, key))
    if attributes:
        yield "**Attributes**"
    yield "\n".join(
        f"- {label}" + (f": {' '.join(text.split())}" if text else "")
        for label, text in attributes.values()
    )
    for key, method in methods.items():
        yield from describe_function(f"#### `{name}.{key}`", key, method)


def fields_of(cls: type) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each annotated attribute, with the docstring that follows it in the source."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    for node, after in pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith(
            "_"
        ):
            text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield name, (f"`{name}: {ast.unparse(node.annotation)}`", text)


def describe_function(heading: str, name: str, function: object) -> Iterator[str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(definition.args))
    call = textwrap.fill(f"{name}({arguments})", 96, subsequent_indent="    ")
    yield from (heading, f"```text\n{call}\n```", markdown(inspect.getdoc(function)))


def markdown(docstring: str | None) -> str:
    """A Google-style docstring, with its sections as lists and its examples as code."""
    paragraphs = (docstring or "").split("\n\n")
    for i, text in enumerate(paragraphs):
        if section := re.match(r"(Args|Returns|Yields|Raises|Attributes):\n", text):
            body = textwrap.dedent(text[section.end() :])
            if section[1] not in ("Returns", "Yields"):
                body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
            paragraphs[i] = f"**{section[1]}**\n\n{body}"
        elif text.startswith(">>>"):
            paragraphs[i] = f"```pycon\n{text}\n```"
    return "\n\n".join(paragraphs)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
