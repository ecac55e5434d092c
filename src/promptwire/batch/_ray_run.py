"""A batch run on a Ray cluster."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Unpack

import ray

from promptwire.batch._api import Run, RunOptions
from promptwire.batch._blocking import run_on_new_loop
from promptwire.batch._ray_pool import ActorPool
from promptwire.batch._records import BatchSummary
from promptwire.batch._runner import run
from promptwire.batch._source import FilePath
from promptwire.batch._worker import Model
from promptwire.engine_bridge import AsyncBridge, BridgeOptions
from promptwire.inputs import EngineError, InputError, SamplingParams
from promptwire.inputs._values import check_int


def run_batch(
    model: Model,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    *,
    address: str = "auto",
    actors: int | None = None,
    actor_options: Mapping[str, Any] | None = None,
    bridge_options: BridgeOptions | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """`promptwire.batch.run_batch`, with an engine in each of several Ray actors.

    Both files stay on this machine. A process that is already connected to Ray stays so, and
    `address` is then not used. `actor_options` are Ray's, such as `num_gpus`; `bridge_options` are
    those of `Bridge`. By default there is an actor for each GPU, or group of GPUs that one engine
    needs, and a single actor on a cluster with none.
    """
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        # An actor has a working folder of its own.
        model = os.path.abspath(model)
    bridge_options = bridge_options or {}
    # Building a bridge checks its options, and loads nothing.
    own_params = AsyncBridge(model, **bridge_options).sampling_params
    plan = Run(own_params if params is None else params, options)
    if actors is not None:
        actors = check_int(actors, "actors", 1, 2**16)

    async def work(count: int, resources: Mapping[str, Any]) -> BatchSummary:
        pool = ActorPool(
            model,
            bridge_options,
            actors=count,
            concurrency=plan.concurrency,
            actor_options=resources,
        )
        try:
            return await run(
                pool, plan.job, input, output, overwrite=plan.overwrite, progress=plan.progress
            )
        finally:
            await pool.aclose()

    with _connected(address):
        gpus = ray.cluster_resources().get("GPU", 0)
        placed = placement(gpus, bridge_options, actors, actor_options or {})
        return run_on_new_loop(work(*placed))


def placement(
    gpus: float, bridge: BridgeOptions, actors: int | None, given: Mapping[str, Any]
) -> tuple[int, dict[str, Any]]:
    """How many actors to start on a cluster with this many GPUs, and what each asks for."""
    uses_gpus = (
        gpus > 0
        and bridge.get("engine", "auto") in ("auto", "transformers", "vllm")
        and str(bridge.get("device") or "cuda").startswith("cuda")
    )
    engine = bridge.get("engine_options") or {}
    needed = engine.get("tensor_parallel_size", 1) * engine.get("pipeline_parallel_size", 1)
    resources = {"num_cpus": 1, "num_gpus": needed if uses_gpus else 0, **given}
    if actors is None:
        actors = max(1, int(gpus / resources["num_gpus"])) if resources["num_gpus"] else 1
    return actors, resources


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    # Ray would start a cluster of its own, which listens on every network interface.
    if address in ("local", ""):
        raise InputError(
            'a batch run joins a cluster, and starts none: run `ray start --head`, then give "auto"'
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(f"cannot connect to Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
