"""What profiles, evaluation runs and the command line share.

The names here need no optional package. Those that need pydantic or PyYAML are in `settings`.
"""

from promptwire._config.gemma import GEMMA_MODELS
from promptwire._config.option_groups import Callback, add_group

__all__ = ["GEMMA_MODELS", "Callback", "add_group"]
