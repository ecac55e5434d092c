"""Run many engines on a Ray cluster: batch runs, and a stage for Ray Data."""

from promptwire.inputs._system import needs_extra

with needs_extra("ray", "Running on Ray"):
    from promptwire.batch._ray import Generate, run_batch

__all__ = ["Generate", "run_batch"]
