"""Real servers on loopback. Each lives for one test module, so that they run one at a time."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from promptwire import SamplingParams
from support.real_vllm import save_tiny_vllm_llama

START_SECONDS = 400


@dataclass
class RunningServer:
    url: str
    process: subprocess.Popen
    log: Path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_vllm_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def hand_over_session(tmp_path_factory):
    """Saves a chat on one engine, and continues each that an earlier engine has saved.

    The servers run one at a time, so the files carry a session from one module to the next. The
    function returns the names of the engines whose sessions it continued.
    """
    folder, params = (
        tmp_path_factory.mktemp("sessions"),
        SamplingParams(temperature=0, max_tokens=6),
    )
    first, second = ([{"role": "user", "content": text}] for text in ("Hello", "And then?"))

    def hand_over(bridge):
        session = bridge.session()
        session.complete({"messages": first}, params)
        session.save(folder / bridge.capabilities.name)
        saved = session.token_ids
        session.complete({"messages": second}, params)
        for path in folder.iterdir():
            moved = bridge.load_session(path)
            assert moved.token_ids == saved
            moved.complete({"messages": second}, params)
            assert moved.token_ids == session.token_ids
            assert moved.sampled_mask == session.sampled_mask
            assert moved.logprobs == pytest.approx(session.logprobs, abs=1e-3)
        return {path.name for path in folder.iterdir()}

    return hand_over


@pytest.fixture(scope="session")
def run_server(tmp_path_factory):
    @contextmanager
    def run(command, **environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        log = tmp_path_factory.mktemp("server") / "log.txt"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
            )
        try:
            server = RunningServer(f"http://127.0.0.1:{port}", process, log)
            wait_until_healthy(server)
            yield server
        finally:
            stop(process)

    return run


def wait_until_healthy(server):
    import httpx

    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            if httpx.get(f"{server.url}/health").status_code == 200:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.3)
    pytest.fail(f"the server did not start:\n{server.log.read_text(errors='replace')[-4000:]}")


def stop(process):
    """Also its workers, which a server that has to be killed would leave behind."""
    import psutil

    workers = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.terminate()
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for worker in psutil.wait_procs(workers, timeout=5)[1]:
        worker.kill()


@pytest.fixture(scope="module")
def raw_logprobs(bridge):
    """The model's logprobs after each of some ids, from one forward pass of transformers."""
    import torch

    from promptwire.testing.conformance._reference import load_reference

    model = load_reference(bridge.preprocessor.model.name, "AutoModelForCausalLM").model

    def compute(ids):
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    return compute
