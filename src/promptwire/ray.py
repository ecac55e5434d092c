"""Many engines on a Ray cluster: a stage for Ray Data, and batch runs."""

from promptwire.inputs._system import needs_extra

with needs_extra("ray", "Running on Ray"):
    from promptwire.batch._ray_run import run_batch
    from promptwire.batch._ray_stage import Generate

__all__ = ["Generate", "run_batch"]
