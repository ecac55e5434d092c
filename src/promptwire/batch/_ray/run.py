"""A batch run on a Ray cluster."""

import logging
import math
import os
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, Unpack

import ray

from promptwire.batch._api import CheckedOptions, RunOptions
from promptwire.batch._blocking import run_on_new_loop
from promptwire.batch._input import FilePath
from promptwire.batch._ray.pool import ActorPool, Model
from promptwire.batch._records import BatchSummary
from promptwire.engine_bridge import AsyncBridge, BridgeOptions
from promptwire.inputs import EngineError, InputError, SamplingParams
from promptwire.inputs._values import check_int

_PARALLELISMS = ("tensor", "pipeline", "data", "prefill_context")


def run_batch(
    model: Model,
    input: FilePath,
    output: FilePath,
    params: SamplingParams | None = None,
    *,
    address: str = "auto",
    actors: int | None = None,
    actor_options: Mapping[str, object] | None = None,
    bridge_options: BridgeOptions | None = None,
    **options: Unpack[RunOptions],
) -> BatchSummary:
    """Run a JSON Lines file like `promptwire.batch.run_batch`, on engines in Ray actors.

    Args:
        model: What each actor opens a bridge on. A folder must be readable on every node.
        input: The file of prompts, on this machine.
        output: The file of results, on this machine.
        params: The sampling parameters, by default those in `bridge_options`.
        address: The cluster to join. It is not used if this process is already connected to Ray.
        actors: How many engines to run. By default there are as many as fit on the cluster's
            GPUs, or one if it has none.
        actor_options: Ray's options for each actor, such as `num_gpus`.
        bridge_options: The options of `Bridge`.
        **options: The options of `promptwire.batch.run_batch`. `concurrency` is per actor.

    Returns:
        The totals over the whole file, including the rows of earlier runs.

    Raises:
        InputError: As for `promptwire.batch.run_batch`, or `address` would start a new cluster.
        EngineError: The cluster cannot be reached, an actor cannot start, two actors differ in
            their settings, or a line failed three times. The run can be resumed.
    """
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        # An actor has a different working directory.
        model = os.path.abspath(model)
    bridge_options = bridge_options or {}
    # Creating a bridge checks its options without loading anything.
    own_params = AsyncBridge(model, **bridge_options).sampling_params
    checked = CheckedOptions(own_params if params is None else params, options)
    if actors is not None:
        actors = check_int(actors, "actors", 1, 2**16)
    with _connected(address):
        gpus = ray.cluster_resources().get("GPU", 0)
        most = gpus and max(n["Resources"].get("GPU", 0) for n in ray.nodes() if n["Alive"])
        count, resources = placement(gpus, bridge_options, actors, actor_options or {}, most)
        pool = ActorPool(model, bridge_options, count, checked.concurrency, resources)
        return run_on_new_loop(_then_close(checked.run(pool, input, output), pool))


async def _then_close(run: Awaitable[BatchSummary], pool: ActorPool) -> BatchSummary:
    async with aclosing(pool):
        return await run


def placement(
    gpus: float,
    bridge: BridgeOptions,
    actors: int | None,
    given: Mapping[str, Any],
    node_gpus: float | None = None,
) -> tuple[int, Mapping[str, object]]:
    """The number of actors for a cluster with this many GPUs, and the Ray options of each.

    `node_gpus` is the most that one node has, if that is not all of them.
    """
    needed = _gpus_needed(bridge, node_gpus or gpus) if gpus else 0
    resources = {"num_cpus": 1, "num_gpus": needed, **given}
    if actors is None:
        actors = max(1, int(gpus / resources["num_gpus"])) if resources["num_gpus"] else 1
    return actors, resources


def _gpus_needed(bridge: BridgeOptions, node_gpus: float) -> float:
    engine, options = bridge.get("engine", "auto"), bridge.get("engine_options") or {}
    is_local = isinstance(engine, str) and ":" not in engine
    devices = options.get("device_map") or str(bridge.get("device") or "auto")
    if not is_local or devices in ("cpu", "mps"):
        return 0
    if isinstance(devices, Mapping):
        # The actor sees only its own GPUs, numbered from 0.
        names = [str(device) for device in devices.values() if str(device) not in ("cpu", "disk")]
        return max(
            (int(name.removeprefix("cuda").lstrip(":") or 0) + 1 for name in names), default=0
        )
    if "device_map" in options and not str(devices).startswith("cuda"):
        return node_gpus
    return math.prod(float(options.get(f"{kind}_parallel_size", 1)) for kind in _PARALLELISMS)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connect to a cluster for the duration, unless this process is already connected."""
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
