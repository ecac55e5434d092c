"""The package as users get it: installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.models import SMOLLM

ROOT = Path(__file__).parents[1]
MAIN_JOB = f"""
import pathlib, sys
import inputs, preprocess, promptwire

assert inputs.MINE and preprocess.MINE
package = pathlib.Path(promptwire.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert promptwire.json_schema()
with promptwire.Bridge({SMOLLM!r}) as bridge:
    params = promptwire.SamplingParams(temperature=0, max_tokens=1)
    print(bridge.complete("The capital of France is", params).text)
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def built_wheel(source):
    # This builds the sdist, and the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return str(next((source / "dist").glob("*.whl")))


def git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "Test")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [built_wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_install_runs_the_main_job_beside_modules_of_our_folders_names(publish, tmp_path):
    source, home, project = tmp_path / "source", tmp_path / "venv", tmp_path / "project"
    for name in ("inputs", "preprocess", "engine_bridge", "src"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    # The new environment borrows our dependencies. Python reads no .pth file of a borrowed
    # folder, so it does not get the checkout with them.
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    flags = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *flags, publish(source), cwd=tmp_path)
    shutil.rmtree(source)

    project.mkdir()
    for name in ("inputs.py", "preprocess.py"):
        (project / name).write_text("MINE = True")
    assert run(python, "-c", MAIN_JOB, cwd=project) == " Paris\n"
    assert "generate" in run(home / "bin" / "promptwire", "--help", cwd=project)
