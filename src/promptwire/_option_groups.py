"""The former home of `add_group`, which `_cli/serve.py` still imports from."""

from promptwire._config import Callback, add_group

__all__ = ["Callback", "add_group"]
