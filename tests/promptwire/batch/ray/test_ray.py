"""Batch runs and the Ray Data stage, on a real cluster of one node."""

import json
import os
import secrets
import signal
import tempfile
import threading
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from promptwire import EngineError, InputError, InputPreprocessor, SamplingParams
from promptwire.testing import ScriptedEngine, ScriptedReply
from support.batches import echo_engine, numbered, read_lines, run_cli, write_lines
from support.models import SMOLLM


@pytest.fixture(scope="module")
def cluster():
    """The address of a cluster that listens on loopback, and contacts nothing else."""
    # Ray's sockets go in this folder, and their paths must be short.
    folder = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
    with folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder.name)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Otherwise Ray finds its own address by connecting to a public DNS server.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # At Ray's own low priority, an actor takes minutes to start on a busy machine.
        patch.setenv("RAY_worker_niceness", "0")
        patch.delenv("RAY_ADDRESS", raising=False)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage statistics off, this process probes cloud metadata.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        nodes = Cluster()
        nodes.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=3,
            num_gpus=0,
            # Ray asks the cloud's metadata server about any TPU that it finds.
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _system_config={"enable_metrics_collection": False},
        )
        try:
            assert nodes.address.startswith("127.0.0.1:")
            yield nodes.address
        finally:
            ray.shutdown()
            nodes.shutdown()


def living_actors():
    from ray._private.state import actors

    return [actor["Pid"] for actor in actors().values() if actor["State"] == "ALIVE"]


@pytest.mark.slow
def test_a_run_outlives_an_actor_that_is_killed(
    cluster, tiny_model, reference_tokenizer, source, output
):
    rows = 100
    write_lines(source, [*numbered(rows), {"prompt": 1}])
    killed_at = []
    ended = threading.Event()

    def kill_an_actor():
        while not ended.is_set() and not (output.exists() and output.stat().st_size > 500):
            time.sleep(0.002)
        (pid,) = living_actors()
        os.kill(pid, signal.SIGKILL)
        killed_at.append(output.read_bytes().count(b"\n"))

    killer = threading.Thread(target=kill_an_actor)
    killer.start()
    arguments = ["batch", source, "-o", output, "-m", tiny_model, "-t", 0, "-n", 4]
    try:
        assert run_cli(*arguments, "--ray", cluster, "--concurrency", 2) == 1
    finally:
        ended.set()
        killer.join()
    assert 0 < killed_at[0] < rows - 10
    *records, bad = read_lines(output)
    assert [record["id"] for record in records] == list(range(rows))
    assert "must be a string" in bad["error"]["message"]
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for i in (0, *range(killed_at[0], killed_at[0] + 4), rows - 1):
        ids = torch.tensor([reference_tokenizer.encode(f"row {i}")])
        expected = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
        assert records[i]["token_ids"] == expected.tolist()

    # What a cluster began, one machine can finish.
    output.write_bytes(output.read_bytes()[:-400])
    assert run_cli(*arguments) == 1
    assert read_lines(output) == [*records, bad]


@pytest.mark.slow
def test_ray_data_gets_a_reply_or_an_error_for_each_row(cluster, tiny_model, reference_tokenizer):
    import ray

    from promptwire.ray import Generate

    ray.init(cluster)
    chat = [{"role": "user", "content": "Hi"}]
    blank = {"prompt": None, "messages": None, "sampling_params": None}
    rows = [
        blank | {"id": 0, "prompt": "row 0"},
        blank | {"id": 1, "prompt": "row 0", "sampling_params": {"max_tokens": 2}},
        blank | {"id": 2, "messages": chat, "sampling_params": {"stop": ["never"]}},
        blank | {"id": 3},
    ]
    params = SamplingParams(temperature=0, max_tokens=4)
    try:
        dataset = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            Generate,
            fn_constructor_kwargs={"model": tiny_model, "params": params},
            compute=ray.data.ActorPoolStrategy(size=1),
            batch_size=4,
        )
        whole, short, chatted, bad = sorted(dataset.take_all(), key=lambda row: row["id"])
    finally:
        ray.shutdown()
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    rendered = reference_tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    text = reference_tokenizer.encode("row 0")
    for row, ids, count in [
        (whole, text, 4),
        (short, text, 2),
        (chatted, rendered["input_ids"], 4),
    ]:
        reply = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0]
        assert json.loads(row["result"])["token_ids"] == reply[len(ids) :].tolist()
        assert row["generated_text"] == reference_tokenizer.decode(reply[len(ids) :])
        assert (row["error"], row["finish_reason"]) == ("", "length")
    assert "has no content" in bad["error"]


@pytest.mark.slow
def test_ctrl_c_ends_a_run_that_waits_for_room(cluster, tiny_model, source, output):
    import ray

    write_lines(source, numbered(1))
    ended = threading.Event()
    ignored = []

    def interrupt():
        while not output.exists():
            if ended.wait(0.05):
                return
        os.kill(os.getpid(), signal.SIGINT)
        if not ended.wait(30):
            ignored.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_pool(
                tiny_model, source, output, "ok", address=cluster, actor_options={"num_cpus": 99}
            )
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
    assert not ignored
    assert not ray.is_initialized()


@pytest.fixture
def local_actors(monkeypatch):
    """Ray's actor calls, served in this process: each real actor takes seconds to start."""
    import asyncio
    import copy
    from types import SimpleNamespace

    from promptwire.batch._ray import pool, run

    started = []

    def create(model, options, job):
        engine = copy.copy(options["engine"])
        engine.requests = []
        started.append(engine)
        actor = pool.EngineActor(model, options | {"engine": engine}, job)
        return SimpleNamespace(
            **{
                name: SimpleNamespace(
                    remote=lambda *args, name=name: asyncio.create_task(getattr(actor, name)(*args))
                )
                for name in ("start", "answer", "close")
            }
        )

    handle = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=create))
    stand_in = SimpleNamespace(
        remote=lambda _: handle,
        kill=lambda _: None,
        is_initialized=lambda: True,
        cluster_resources=dict,
    )
    for module in (pool, run):
        monkeypatch.setattr(module, "ray", stand_in)
    return started


def run_pool(pre, source, output, reply, params=None, **options):
    from promptwire.ray import run_batch

    bridge = {"engine": ScriptedEngine(reply, chunk_size=64)}
    return run_batch(pre, source, output, params, bridge_options=bridge, progress=False, **options)


def test_actors_share_the_lines_and_the_order_holds(local_actors, pre, source, output):
    write_lines(source, numbered(90))

    def reply(request):
        all_working = len(local_actors) == 3 and all(engine.requests for engine in local_actors)
        return ScriptedReply(request.inputs["prompt_token_ids"], delay=0 if all_working else 0.5)

    run_pool(pre, source, output, reply, actors=3, concurrency=2)
    assert [row["text"] for row in read_lines(output)] == [f"row {i}" for i in range(90)]
    assert [bool(engine.requests) and engine.closed for engine in local_actors] == [True] * 3
    assert sum(len(engine.requests) for engine in local_actors) == 90


def test_a_line_that_fails_three_engines_stops_the_run(local_actors, pre, source, output):
    write_lines(source, numbered(6))

    def reply(request):
        return (
            EngineError("boom")
            if pre.decode(request.inputs["prompt_token_ids"]) == "row 3"
            else "ok"
        )

    with pytest.raises(EngineError, match="failed at line 4: boom"):
        run_pool(pre, source, output, reply, concurrency=1)
    assert [row["text"] for row in read_lines(output)] == ["ok"] * 3
    assert run_pool(pre, source, output, "ok").resumed == 3


def test_an_actors_refusal_to_start_reaches_the_caller(local_actors, pre, source, output):
    write_lines(source, numbered(2))
    with pytest.raises(InputError, match=r"^stop_token_ids\[0\] is 1000000"):
        run_pool(pre, source, output, "ok", SamplingParams(stop_token_ids=[10**6]), actors=2)


def test_an_actor_that_refuses_the_job_closes_its_engine(local_actors, pre, source, output):
    write_lines(source, numbered(1))
    with pytest.raises(InputError):
        run_pool(pre, source, output, "ok", SamplingParams(stop_token_ids=[10**6]))
    assert [engine.closed for engine in local_actors] == [True]


def test_an_actor_finds_a_relative_folder_from_its_own_working_folder(
    local_actors, tiny_model, source, output, monkeypatch
):
    from promptwire.batch._ray.pool import EngineActor

    start = EngineActor.start

    def start_elsewhere(actor):
        monkeypatch.chdir(output.parent)
        return start(actor)

    monkeypatch.setattr(EngineActor, "start", start_elsewhere)
    monkeypatch.chdir(tiny_model)
    write_lines(source, numbered(1))
    assert run_pool(".", source, output, "ok").failed == 0


def test_arrows_arrays_of_numbers_reach_the_template_as_lists():
    import pyarrow

    from promptwire.ray import Generate

    chat = [{"role": "user", "content": "Hi"}]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": [1, 2]}}}
    row = {"messages": chat, "tools": [tool], "chat_template_kwargs": {"flags": [True]}}
    table = pyarrow.Table.from_pylist([row])
    template = (
        "{{ tools[0].function.parameters.enum | tojson }} {{ flags }} {{ messages[0].content }}"
    )
    model = InputPreprocessor.from_pretrained(SMOLLM, chat_template=template)
    stage = Generate(model, engine=echo_engine())
    with stage._bridge:
        added = stage({name: table[name].to_numpy() for name in row})
    assert (added["error"][0], added["generated_text"][0]) == ("", "[1, 2] [True] Hi")


@pytest.mark.parametrize(
    ("gpus", "bridge", "given", "expected"),
    [
        (0, {}, {}, (1, 0)),
        (8, {}, {}, (8, 1)),
        (
            8,
            {"engine_options": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}},
            {},
            (2, 4),
        ),
        (2, {}, {"num_gpus": 0.5}, (4, 0.5)),
        (8, {"device": "auto"}, {}, (8, 1)),
        (8, {"engine_options": {"data_parallel_size": 2, "tensor_parallel_size": 2}}, {}, (2, 4)),
        (8, {"engine_options": {"device_map": "auto"}}, {}, (1, 8)),
        (8, {"engine_options": {"device_map": {"a": 0, "b": "cuda:1", "c": "cpu"}}}, {}, (4, 2)),
        (8, {"device": "cpu"}, {}, (1, 0)),
        (8, {"engine": "http://127.0.0.1:1"}, {}, (1, 0)),
    ],
)
def test_by_default_the_actors_fill_the_gpus(gpus, bridge, given, expected):
    from promptwire.batch._ray.run import placement

    actors, resources = placement(gpus, bridge, None, given)
    assert (actors, resources["num_gpus"]) == expected


def test_no_cluster_is_started_unasked(pre, source, output):
    with pytest.raises(InputError, match="ray start --head"):
        run_pool(pre, source, output, "ok", address="local")
