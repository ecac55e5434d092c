"""Batch runs on Ray actors, and a stage for Ray Data. Importing this needs Ray."""

from promptwire.batch._ray.run import run_batch
from promptwire.batch._ray.stage import Generate

__all__ = ["Generate", "run_batch"]
