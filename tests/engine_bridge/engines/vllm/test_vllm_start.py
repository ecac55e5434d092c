"""What is refused before vLLM starts, and vLLM in a script of its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
import transformers

from promptwire import Bridge, InputError, InputPreprocessor, SamplingParams, UnsupportedError
from promptwire.engine_bridge._engines.shared.setup import EngineSetup
from promptwire.engine_bridge._engines.vllm import refusal
from promptwire.engine_bridge._engines.vllm.launch import checked_arguments
from support.models import BERT, SMOLLM, T5
from support.real_vllm import (
    ENVIRONMENT,
    WITH_WORKER,
    engine_processes,
    inspecting_in_process,
    still_running,
    vllm_bridge,
)

pytestmark = pytest.mark.engines


@pytest.fixture(autouse=True, scope="module")
def quick_inspection():
    """vLLM caches what it finds, so this also saves the scripts below that time."""
    with inspecting_in_process():
        yield


def test_t5_is_refused_before_any_process_starts():
    with pytest.raises(UnsupportedError, match='not run T5 models; .* engine="transformers"'):
        vllm_bridge(T5)
    assert still_running(engine_processes()) == []


def test_auto_learns_which_models_vllm_runs(pre):
    assert refusal(EngineSetup(preprocessor=pre)) is None
    for model, reason in ((T5, "does not run T5"), (BERT, "no head")):
        assert reason in refusal(EngineSetup(preprocessor=InputPreprocessor.from_pretrained(model)))


def test_a_loaded_model_is_refused(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    with pytest.raises(UnsupportedError, match="already loaded"):
        vllm_bridge(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_paralel_size": 2}, "did you mean 'tensor_parallel_size'"),
        ({"structured_outputs_config": {"bakend": "xgrammar"}}, "did you mean 'backend'"),
        ({"revision": "other"}, "pass revision= to the bridge"),
        ({"dtype": "float16"}, "the bridge's dtype is float32"),
        ({"logprobs_mode": "processed_logprobs"}, "pass logprobs_mode="),
        ({"logprobs_mode": "raw_logits"}, "never reports logits"),
        ({"override_generation_config": {"top_k": 1}}, "use SamplingParams"),
        ({"max_model_len": 10**6}, "max_model_len"),
        ({"tensor_parallel_size": 2}, "attention heads"),
        ({"max_num_seqs": "many"}, "vLLM refused"),
    ],
)
def test_a_wrong_option_is_refused_by_name(pre, options, message):
    with pytest.raises(InputError, match=message):
        vllm_bridge(pre, options)


def test_a_device_that_vllm_was_not_built_for_is_refused(pre):
    with pytest.raises(UnsupportedError, match="device is 'mps', but this build of vLLM runs on"):
        vllm_bridge(pre, device="mps")


def test_parallel_sizes_and_the_context_limit_are_passed_on():
    pre = InputPreprocessor.from_pretrained(SMOLLM, max_model_len=256)
    options = {"tensor_parallel_size": 3, "pipeline_parallel_size": 2}
    arguments = checked_arguments(EngineSetup(preprocessor=pre, options=options))
    assert (arguments.tensor_parallel_size, arguments.pipeline_parallel_size) == (3, 2)
    assert arguments.max_model_len == 256


def start_script(folder, source, *arguments):
    """Run a script as a user would, with none of the variables that an earlier engine set."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "LD_PRELOAD"))}
    with (folder / "stderr").open("w") as stderr:
        return subprocess.Popen(
            [sys.executable, script, *arguments],
            env=inherited | ENVIRONMENT | WITH_WORKER,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )


def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    source = f"""
        from promptwire import Bridge
        Bridge({SMOLLM!r}, engine="vllm", engine_options={{"enforce_eager": True}})
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.read() == ""
    last_line = (tmp_path / "stderr").read_text().splitlines()[-1]
    assert "EngineError" in last_line
    assert 'if __name__ == "__main__":' in last_line


class TestGemmaInAScript:
    """One run: a model that scales its embeddings, and whose generation config is far from neutral.

    The script is then killed, with its bridge open.
    """

    ids = (50, 60, 70, 80)
    source = """
        import json, sys
        from promptwire import Bridge, SamplingParams

        if __name__ == "__main__":
            options = {"enforce_eager": True}
            bridge = Bridge(sys.argv[1], engine="vllm", dtype="float32", engine_options=options)
            ids, greedy = json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=8)
            sampled = bridge.complete(ids, SamplingParams(n=8, max_tokens=2)).outputs
            replies = {
                "ids": bridge.complete(ids, greedy).token_ids,
                "embeds": bridge.complete({"prompt_embeds": bridge.embed(ids)}, greedy).token_ids,
                "sampled": [output.token_ids for output in sampled],
            }
            bridge.update_weights(sys.argv[3])
            replies["updated"] = bridge.complete(ids, greedy).token_ids
            print(json.dumps(replies), flush=True)
            sys.stdin.read()
    """

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("gemma")
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        config = transformers.Gemma3TextConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            layer_types=["sliding_attention", "full_attention"],
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
            max_position_embeddings=512,
            initializer_range=0.1,
            eos_token_id=tokenizer.eos_token_id,
        )
        torch.manual_seed(0)
        model = transformers.Gemma3ForCausalLM(config)
        reply = model.generate(torch.tensor([cls.ids]), do_sample=False, max_new_tokens=8)
        expected = reply[0, len(cls.ids) :].tolist()
        model.generation_config.update(
            do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=expected, max_length=6
        )
        model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        refusal(EngineSetup(preprocessor=InputPreprocessor.from_pretrained(folder / "model")))
        newer = transformers.Gemma3ForCausalLM(config)
        newer.save_pretrained(folder / "newer")
        updated = newer.generate(torch.tensor([cls.ids]), do_sample=False, max_new_tokens=8)
        arguments = folder / "model", json.dumps(cls.ids), folder / "newer"
        with start_script(folder, cls.source, *arguments) as process:
            try:
                first_line = process.stdout.readline()
                assert first_line, (folder / "stderr").read_text()
                processes = engine_processes(process.pid)
            finally:
                process.kill()
            left = still_running(processes, seconds=60)
            for orphan in left:
                orphan.kill()
            yield {
                "expected": expected,
                "updated": updated[0, len(cls.ids) :].tolist(),
                "output": first_line + process.stdout.read(),
                "started": processes,
                "left": left,
            }

    def test_standard_output_has_only_what_the_script_printed(self, run):
        assert json.loads(run["output"]).keys() == {"ids", "embeds", "sampled", "updated"}

    def test_the_generation_config_has_no_effect(self, run):
        replies = json.loads(run["output"])
        assert replies["ids"] == run["expected"]
        assert len(set(map(tuple, replies["sampled"]))) > 1

    def test_scaled_embeddings_give_the_reply_of_the_ids(self, run):
        assert json.loads(run["output"])["embeds"] == run["expected"]

    def test_new_weights_reach_a_worker_in_its_own_process(self, run):
        assert json.loads(run["output"])["updated"] == run["updated"] != run["expected"]

    def test_the_engine_and_its_worker_end_with_a_script_that_is_killed(self, run):
        assert len(run["started"]) == 2
        assert run["left"] == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and the official vLLM")
def test_auto_takes_vllm_on_a_gpu_and_gives_the_ids_of_transformers():
    prompt, params = "The capital of France is", SamplingParams(temperature=0, max_tokens=8)
    with Bridge(SMOLLM, dtype="float32", engine_options={"gpu_memory_utilization": 0.5}) as bridge:
        assert bridge.capabilities.name == "vllm"
        result = bridge.complete(prompt, params)
        from_rows = bridge.complete({"prompt_embeds": bridge.embed(prompt)}, params)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = torch.tensor([result.prompt_token_ids])
    expected = model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :].tolist()
    assert result.token_ids == from_rows.token_ids == expected
