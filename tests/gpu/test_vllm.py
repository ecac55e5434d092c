"""The conformance suite on vLLM, and the embedded engine's speed beside it."""

import importlib.util
import os

import pytest
from half_precision import TextInBfloat16
from random_models import tokenizer
from timing import speedup, through, timed_model

from promptwire import Bridge
from promptwire.testing import conformance
from support.real_vllm import ENVIRONMENT

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)


def open_vllm(model, device, dtype, logprobs_mode="raw", **options):
    options |= {"enforce_eager": True, "max_num_seqs": 16}
    if device == "cuda":
        options |= {"gpu_memory_utilization": 0.4, "enable_sleep_mode": True}
    else:
        os.environ.update(ENVIRONMENT)
    return Bridge(
        model, engine="vllm", dtype=dtype, logprobs_mode=logprobs_mode, engine_options=options
    )


class TestFloat32WithProcessedLogprobs(conformance.EngineConformance):
    # On a GPU, vLLM's attention kernels may multiply float32 with 11 significant bits.
    tolerance = 0.01

    @pytest.fixture(scope="class")
    @staticmethod
    def bridge(text_model, device):
        with open_vllm(text_model, device, "float32", "processed") as bridge:
            yield bridge


class TestBfloat16WithAdapters(TextInBfloat16, conformance.EngineConformance):
    @pytest.fixture(scope="class")
    @staticmethod
    def bridge(text_model, device):
        with open_vllm(text_model, device, "bfloat16", enable_lora=True) as bridge:
            yield bridge


def test_both_engines_serve_the_timed_requests(device, report, tmp_path):
    """The speed has a target only on a CPU with a real model, in `scripts/benchmark`."""
    model = timed_model(device)
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with (
        open_vllm(str(tmp_path), device, str(model.dtype).removeprefix("torch.")) as vllm,
        Bridge(model, tokenizer=tokenizer(), engine="transformers") as embedded,
    ):
        ratio = speedup(through(embedded, temperature=0), through(vllm, temperature=0), 16, 3)
    report(f"16 greedy requests on the embedded engine: {ratio:.2f}x vLLM without CUDA graphs")
