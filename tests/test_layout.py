"""The import rules of docs/architecture.md, and the examples in docstrings."""

import ast
import doctest
import graphlib
import importlib
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = ("inputs", "preprocess", "engine_bridge")
ENGINES = "promptwire.engine_bridge._engines"
MAX_MODULES = 16


def source_files():
    """Each module's name and file. `rglob` does not follow the symlinks in src/promptwire."""
    bases = {ROOT / part: ("promptwire", part) for part in PARTS}
    for base, package in (bases | {ROOT / "src" / "promptwire": ("promptwire",)}).items():
        for path in sorted(base.rglob("*.py")):
            name = ".".join((*package, *path.relative_to(base).with_suffix("").parts))
            yield name.removesuffix(".__init__"), path


FILES = dict(source_files())
FOLDERS = {name for name, path in FILES.items() if path.name == "__init__.py"}


@cache
def tree_of(module):
    return ast.parse(FILES[module].read_text(encoding="utf-8"))


def imports_of(module):
    """(module, name) for each import of our own code, lazy and TYPE_CHECKING ones too."""
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names if node.module in FILES else ():
                submodule = f"{node.module}.{alias.name}"
                yield (submodule, None) if submodule in FILES else (node.module, alias.name)


IMPORTS = [(module, *target) for module in FILES for target in imports_of(module)]


def folder_of(module):
    return module if module in FOLDERS else module.rpartition(".")[0]


def is_within(module, folder):
    return f"{module}.".startswith(f"{folder}.")


def level_of(module):
    parts = (i for i, part in enumerate(PARTS) if is_within(module, f"promptwire.{part}"))
    return next(parts, len(PARTS))


@cache
def all_of(folder):
    assignments = (node for node in tree_of(folder).body if isinstance(node, ast.Assign))
    lists = (node.value for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    return {name for names in lists for name in ast.literal_eval(names)}


@cache
def listed_by(folder):
    """`__all__`, and `import name as name`, by which a public package shares a private name."""
    aliases = (node for node in ast.walk(tree_of(folder)) if isinstance(node, ast.alias))
    return all_of(folder) | {alias.name for alias in aliases if alias.asname == alias.name}


def test_a_part_imports_only_the_parts_below_it():
    assert len(IMPORTS) > 1000
    assert [item for item in IMPORTS if level_of(item[1]) > level_of(item[0])] == []


def test_only_what_a_folder_lists_is_imported_from_outside_it():
    crossing = [item for item in IMPORTS if not is_within(item[0], folder_of(item[1]))]
    assert [
        (module, target, name)
        for module, target, name in crossing
        if target not in FOLDERS or name not in {None, "*", *listed_by(target)}
    ] == []


def test_the_top_layer_uses_only_the_bridges_public_names():
    bridge = "promptwire.engine_bridge"
    assert [
        (module, target, name)
        for module, target, name in IMPORTS
        if level_of(module) == len(PARTS) and is_within(target, bridge)
        if target != bridge or (name and name not in all_of(bridge))
    ] == []


def test_the_top_layer_reads_no_private_attribute_of_a_bridge_or_a_session():
    private = re.compile(r"(bridge|session|preprocessor|pipeline)\._[a-z]")
    top = (module for module in FILES if level_of(module) == len(PARTS))
    assert [
        (module, ast.unparse(node))
        for module in top
        for node in ast.walk(tree_of(module))
        if isinstance(node, ast.Attribute) and private.search(ast.unparse(node))
    ] == []


def test_there_is_no_import_cycle():
    graph = graphlib.TopologicalSorter()
    for module, target, _ in IMPORTS:
        graph.add(module, target)
    assert set(graph.static_order()) <= FILES.keys()


def test_no_engine_imports_another():
    def engine_of(module):
        name = folder_of(module).removeprefix(ENGINES).split(".")[1:2]
        return name[0] if is_within(module, ENGINES) and name else None

    assert {engine_of(module) for module in FILES} >= {"transformers", "vllm", "http"}
    assert [
        (module, target)
        for module, target, _ in IMPORTS
        if engine_of(module) and engine_of(target) not in (None, "shared", engine_of(module))
    ] == []


def test_a_private_folder_has_the_underscore_and_its_files_have_none():
    inside_private = (name for name in FILES if "._" in name.rpartition(".")[0])
    assert [name for name in inside_private if name.rpartition(".")[2].startswith("_")] == []


def test_a_folder_holds_few_modules():
    counts = Counter(folder_of(module) for module in FILES.keys() - FOLDERS)
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_each_folder_of_tests_mirrors_a_folder_of_source():
    def plain(name):
        return name.replace("._", ".").removeprefix("promptwire.")

    tested = {
        ".".join(path.parent.relative_to(ROOT / "tests").parts)
        for path in (ROOT / "tests").glob("*/**/test_*.py")
    }
    tested.remove("gpu")  # The tests of scripts/test-gpu, which has its own settings for pytest.
    assert {plain(name) for name in tested} - {plain(name) for name in FOLDERS} == set()


def test_the_source_has_at_most_ten_any_in_a_thousand_lines():
    text = "".join(path.read_text(encoding="utf-8") for path in FILES.values())
    assert len(re.findall(r"\bAny\b", text)) * 100 <= text.count("\n")


@pytest.mark.parametrize(
    "name", [name for name, path in FILES.items() if ">>> " in path.read_text(encoding="utf-8")]
)
def test_a_docstrings_example_holds(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed
