"""Which part may import which, and the examples in docstrings."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "inputs": {"inputs"},
    "preprocess": {"inputs", "preprocess"},
    "engine_bridge": {"inputs", "preprocess", "engine_bridge"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_the_parts_below_it(part):
    used = {
        (name.partition(".")[2].partition(".")[0], path.name)
        for path in (ROOT / part).rglob("*.py")
        for name in imports_of(path)
        if name.partition(".")[0] == "promptwire"
    }
    assert used
    assert {(other, file) for other, file in used if other not in MAY_IMPORT[part]} == set()


def modules_with_examples():
    folders = {ROOT / part: ("promptwire", part) for part in MAY_IMPORT}
    for folder, package in (folders | {ROOT / "src" / "promptwire": ("promptwire",)}).items():
        for path in sorted(folder.rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                name = ".".join((*package, *path.relative_to(folder).with_suffix("").parts))
                yield name.removesuffix(".__init__")


@pytest.mark.parametrize("name", dict.fromkeys(modules_with_examples()))
def test_a_docstrings_example_holds(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed
