"""Runs the manual's code and the examples."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block under `<!-- needs: ... -->` needs a GPU, a server or a cluster, and is only compiled.
BLOCK = re.compile(r"^(<!-- needs: .*? -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


CODE_PAGES = [page for page in PAGES if BLOCK.search(page.read_text())]


def code_of(page, *, with_needs):
    """A page's blocks as one script. Each line keeps its number in the page."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        if with_needs or not block[1]:
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
            lines += block[2].splitlines()
    return "\n".join(lines)


@pytest.mark.slow
def test_the_manuals_code_and_the_examples_pass_mypy_strict(tmp_path):
    for page in CODE_PAGES:
        name = f"page_{page.stem.replace('-', '_')}.py"
        (tmp_path / name).write_text(code_of(page, with_needs=True))
    command = [sys.executable, "-m", "mypy", *tmp_path.iterdir(), *ROOT.glob("examples/*.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "page",
    [CODE_PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in CODE_PAGES[1:])],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compile(code_of(page, with_needs=True), str(page), "exec")
    script = tmp_path / "page.py"
    script.write_text(code_of(page, with_needs=False))
    names = runpy.run_path(str(script), run_name="__main__")
    for name, test in names.items():
        if name.startswith("test_"):
            test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.name not in readme] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def run_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_the_library_example_answers_each_kind_of_prompt(capsys):
    *france, spain = run_example("complete.py", capsys)
    assert france == ["text:  Paris", "ids:  Paris", "embeddings:  Paris"]
    assert "Madrid" in spain


@pytest.mark.slow
def test_the_session_example_builds_on_its_first_reply(capsys):
    first, second = run_example("streaming_session.py", capsys)
    assert first == " Paris"
    assert "Seine" in second
