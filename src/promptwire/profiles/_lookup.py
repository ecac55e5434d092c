"""Finds a profile class by the name that `--profile` takes."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from promptwire.inputs import InputError, PromptwireError
from promptwire.inputs._values import suggestion
from promptwire.profiles._profile import ModelProfile
from promptwire.profiles._shipped import SHIPPED


def find_profile(name: str) -> type[ModelProfile]:
    """Find a profile class by name.

    Args:
        name: The name of a shipped profile, or your own as `MODULE:CLASS` or `FILE.py:CLASS`.
            That module or file is imported, which runs its code.

    Returns:
        The class, not an instance.

    Raises:
        InputError: There is no such profile, or importing its module failed.
        OSError: The file cannot be read.
    """
    source, colon, class_name = name.rpartition(":")
    if not colon:
        shipped = {kind.profile_name: kind for kind in SHIPPED}
        if (found := shipped.get(name.lower().replace("_", "-"))) is None:
            raise InputError(
                f"unknown profile {name!r} (give your own as MODULE:CLASS or FILE.py:CLASS); "
                f"{suggestion(name, shipped)}"
            )
        return found
    try:
        module = _run_file(source) if source.endswith(".py") else _import(source)
    except (PromptwireError, OSError):
        raise
    except Exception as error:
        raise InputError(f"{source} cannot be imported: {type(error).__name__}: {error}") from error
    profiles = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, ModelProfile) and value is not ModelProfile
    }
    if class_name not in profiles:
        raise InputError(
            f"{source} has no profile named {class_name!r}; {suggestion(class_name, profiles)}"
        )
    return profiles[class_name]


def _import(name: str) -> ModuleType:
    # An installed command, unlike `python -m`, does not look in the current folder.
    sys.path.append(folder := os.getcwd())
    try:
        return importlib.import_module(name)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def _run_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_promptwire_profile_{Path(path).stem}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    # pydantic finds the names in a class's annotations through sys.modules.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
