"""Loading, closing, and never closing."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import transformers as hf

from promptwire import AsyncBridge, EngineError, InputError, UnsupportedError
from support.architectures import build, byte_tokenizer, generated, greedy, open_bridge, random_ids

PROMPT = random_ids(10)


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    return save(llama, tmp_path_factory.mktemp("llama"))


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name == "promptwire-engine"}


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
        pytest.param(
            "mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason="no GPU")
        ),
    ],
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
async def test_a_folder_runs_on_a_device(folder, llama, device, attention):
    prompts, options = [PROMPT, PROMPT[:4]], {"attn_implementation": attention}
    async with AsyncBridge(
        folder, engine="transformers", device=device, engine_options=options
    ) as bridge:
        results = await bridge.complete_batch(prompts, [greedy(6), greedy(6, repetition_penalty=2)])
    assert results[0].token_ids == generated(llama, PROMPT, 6)
    assert results[1].token_ids == generated(llama, PROMPT[:4], 6, repetition_penalty=2.0)


@pytest.mark.parametrize(("asked", "used"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
async def test_a_cpu_computes_in_float32_unless_told_otherwise(tmp_path, asked, used):
    folder = save(build("llama").bfloat16(), tmp_path)
    async with AsyncBridge(folder, engine="transformers", device="cpu", dtype=asked) as bridge:
        rows = await bridge.embed(PROMPT)
        from_rows = await bridge.complete({"prompt_embeds": rows.double()}, greedy(4))
        assert from_rows.token_ids == (await bridge.complete(PROMPT, greedy(4))).token_ids
    assert rows.dtype == used


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"engine_options": {"max_num_seq": 1}}, InputError, "did you mean 'max_num_seqs'"),
        ({"engine_options": {"max_num_seqs": 0}}, InputError, "max_num_seqs is 0"),
        ({"engine_options": {"attn_implementation": "magic"}}, EngineError, "magic"),
        ({"engine_options": {"attn_implementation": "flash_attention_3"}}, UnsupportedError, "hub"),
        ({"device": "toaster"}, InputError, "device is 'toaster'"),
        ({"device": "xla"}, UnsupportedError, "no such device"),
    ],
)
async def test_a_wrong_option_is_named(folder, options, error, message):
    with pytest.raises(error, match=message):
        await AsyncBridge(folder, engine="transformers", **options).start()


@pytest.mark.parametrize("wanted", [False, True])
async def test_kernels_come_from_the_hub_only_if_asked_for(folder, monkeypatch, wanted):
    asked = []
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda _, on, *a: asked.append(on))
    options = {"use_kernels": True} if wanted else {}
    async with AsyncBridge(folder, engine="transformers", engine_options=options):
        assert asked == [wanted]


async def test_weights_are_loaded_straight_onto_an_accelerator(folder, monkeypatch):
    def refuse(name, *, device_map, **options):
        raise OSError(f"asked for {device_map}")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", refuse)
    with pytest.raises(EngineError, match="asked for cuda"):
        await AsyncBridge(folder, engine="transformers", device="auto").start()


async def test_pickled_weights_are_not_loaded(llama, tmp_path):
    save(llama, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(llama.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(EngineError, match="safetensors"):
        await AsyncBridge(tmp_path, engine="transformers").start()


async def test_a_checkpoint_that_lacks_weights_is_not_filled_with_random_ones(tmp_path):
    model = build("llama")
    del model.model.layers[1].mlp
    with pytest.raises(EngineError, match="layers.1.mlp"):
        await AsyncBridge(save(model, tmp_path), engine="transformers").start()


async def test_closing_fails_open_requests_and_ends_the_thread(llama):
    others = engine_threads()
    bridge = open_bridge(llama)
    stream = bridge.generate(PROMPT, greedy(2000, ignore_eos=True))
    await anext(stream)
    await bridge.aclose()
    with pytest.raises(EngineError, match="closed"):
        async for _ in stream:
            pass
    assert engine_threads() <= others


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancel", "close"])
@pytest.mark.parametrize("kind", ["complete", "grammar", "loglikelihood", "embed"])
async def test_a_request_ends_at_whichever_turn_of_the_loop_it_is_stopped(llama, kind, ending):
    endless = greedy(2000, ignore_eos=True)
    start = {
        "complete": lambda b: b.complete(PROMPT, endless),
        "grammar": lambda b: b.complete(
            PROMPT, greedy(2000, structured_outputs={"regex": "a{1999}"})
        ),
        "loglikelihood": lambda b: b.loglikelihood(PROMPT, [PROMPT] * 9),
        "embed": lambda b: b.embed(PROMPT),
    }[kind]
    for turns in range(20):
        async with open_bridge(llama, max_num_seqs=1) as bridge:
            task = asyncio.create_task(start(bridge))
            for _ in range(turns):
                await asyncio.sleep(0.0002)
            if ending == "cancel":
                task.cancel()
                await asyncio.wait_for(bridge.complete(PROMPT, greedy(1)), 60)
            else:
                await asyncio.wait_for(bridge.aclose(), 60)
            assert (await asyncio.wait([task], timeout=60))[0]
            assert task.cancelled() or isinstance(task.exception(), EngineError | None)


async def test_a_bridge_that_is_dropped_frees_its_thread_and_model():
    others, model = engine_threads(), build("llama")
    bridge, alive = open_bridge(model), weakref.ref(model)
    await bridge.complete(PROMPT, greedy(2))
    (thread,) = engine_threads() - others
    del bridge, model
    for _ in range(500):
        await asyncio.sleep(0.01)
        gc.collect()
        if not thread.is_alive() and alive() is None:
            return
    pytest.fail("the engine outlived its bridge")


@pytest.mark.slow
def test_a_process_exits_cleanly_in_the_middle_of_a_reply(folder):
    script = (
        "import sys\n"
        "from promptwire import Bridge, SamplingParams\n"
        "bridge = Bridge(sys.argv[1], engine='transformers')\n"
        "stream = bridge.generate('Hi', SamplingParams(max_tokens=2000, ignore_eos=True, n=4))\n"
        "print(len(next(stream).token_ids))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder], capture_output=True, text=True, cwd=Path(folder)
    )
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert "Traceback" not in done.stderr
