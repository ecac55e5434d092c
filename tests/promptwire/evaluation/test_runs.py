"""Evaluations from a config to the generated files."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from promptwire import EngineError, InputError, InputPreprocessor, UnsupportedError
from promptwire.evaluation import run_evaluation
from promptwire.testing import ScriptedEngine
from support.batches import echo, echo_engine, run_cli
from support.models import BERT, SMOLLM

DATA = Path(__file__).parents[2] / "data" / "evaluation"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def load(path):
    return json.loads(Path(path).read_bytes())


def test_a_tensorrt_config_runs_on_the_embedded_engine_with_only_the_model_changed(
    tiny_model, reference_tokenizer, capsys
):
    config = Path("tensorrt.yaml")
    text = config.read_text(encoding="utf-8")
    for location in ("/engines/llama-fp8-tp2", "/models/llama"):
        text = text.replace(location, tiny_model)
    config.write_text(text, encoding="utf-8")
    assert run_cli("eval", config) == 0

    said = capsys.readouterr()
    for name in ("gpu_weights_percent", "multi_block_mode", "tp", "max_seq_len"):
        assert said.err.count(f"runner.{name}") == 1
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for name, length in (("capitals", 6), ("sums", 3)):
        expected = load(f"prompts/{name}.eval-prompt.json")
        for sample in expected["samples"]:
            ids = torch.tensor([reference_tokenizer.encode(sample["prompt"])])
            reply = model.generate(
                ids, max_new_tokens=length, repetition_penalty=1.05, no_repeat_ngram_size=3
            )
            sample["generated"] = reference_tokenizer.decode(reply[0, ids.shape[1] :])
        path = f"outputs/trial/{name}.eval-generated.json"
        assert load(path) == expected
        assert path in said.out.splitlines()
    info = load("outputs/trial/_config.json")["inference_result_info"]
    assert info["dataset_profiles"]["(total)"]["num_prompt"] == 3
    assert info["dump_prompts_config"] == {"num_few_shots": 0, "output_length_delta": 2}

    assert run_cli("eval", config, "--set", "generation_config.repetition_penalty=1.2") == 1
    assert "repetition_penalty was 1.05, and is now 1.2" in capsys.readouterr().err


@pytest.fixture
def evaluate(pre, monkeypatch):
    """Runs these samples with these settings, and gives the generated samples."""
    notes = []
    load_preprocessor = InputPreprocessor.from_pretrained

    def shared(model, **options):
        is_plain = model == SMOLLM and not options["max_model_len"]
        return pre if is_plain else load_preprocessor(model, **options)

    monkeypatch.setattr(InputPreprocessor, "from_pretrained", shared)

    def evaluate(samples, engine=None, *, overwrite=False, model=SMOLLM, **settings):
        dataset = {"target_dataset": "set", "output_length": 64, "samples": samples}
        Path("set.json").write_text(json.dumps(dataset))
        Path("c.yaml").write_text("prompt_json_path: set.json\nrunner:\n  max_seq_len: 8192\n")
        evaluate.summary = run_evaluation(
            "c.yaml",
            model=model,
            overrides=settings,
            engine=engine or echo_engine(),
            overwrite=overwrite,
            progress=False,
            notify=notes.append,
        )
        return load(evaluate.summary.output_dir / "set.eval-generated.json")["samples"]

    evaluate.notes = notes
    return evaluate


def test_every_key_of_a_sample_is_kept(evaluate):
    (sample,) = evaluate([{"prompt": "Hi", "label": math.nan, "$promptwire": "\udc80"}])
    assert math.isnan(sample.pop("label"))
    assert sample == {"prompt": "Hi", "$promptwire": "\udc80", "generated": "Hi"}
    assert evaluate.summary.output_dir == Path("outputs/HuggingFaceTB--SmolLM2-135M-Instruct")


def test_a_chat_gets_the_templates_ids(evaluate, reference_tokenizer):
    engine = echo_engine()
    evaluate([{"prompt": "Hi", "system_prompt": "Be brief."}], engine, apply_chat_template=True)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert echo(engine.requests[0]) == expected["input_ids"]


def test_special_tokens_can_be_left_out(evaluate):
    from transformers import AutoTokenizer

    engine = ScriptedEngine(lambda _: [5, 2])
    settings = {"runner.engine_dir": SMOLLM, "runner.tokenizer_dir": BERT, "runner.max_seq_len": 99}
    evaluate(
        [{"prompt": "Hi"}],
        engine,
        model=None,
        tokenize_kwargs={"add_special_tokens": False},
        **settings,
    )
    reference = AutoTokenizer.from_pretrained(BERT)
    assert echo(engine.requests[0]) == reference.encode("Hi")[1:-1]


def test_truncation_cuts_from_the_right(evaluate):
    kwargs = {"truncation": True, "max_length": 2}
    assert (
        evaluate([{"prompt": "one two three"}], tokenize_kwargs=kwargs)[0]["generated"] == "one two"
    )


def test_truncation_to_the_whole_context_leaves_room_for_the_reply(evaluate):
    settings = {"runner.max_seq_len": 200, "tokenize_kwargs.truncation": True}
    engine = echo_engine()
    (sample,) = evaluate([{"prompt": "word " * 300}], engine, **settings)
    assert "generation_error" not in sample
    assert (len(echo(engine.requests[0])), engine.requests[0].max_tokens) == (200 - 64, 64)
    # A run resumes only with the settings that it stored.
    (stored,) = Path().rglob("*.resume.json")
    assert load(stored)["settings"]["max_length"] == 200


def test_max_new_tokens_caps_a_datasets_length_with_a_note(evaluate):
    samples = evaluate([{"prompt": "one two three"}], generation_config={"max_new_tokens": 1})
    assert samples[0]["generated"] == "one"
    assert "max_new_tokens allows 1" in evaluate.notes[0]


def test_each_sample_and_sequence_has_its_own_fixed_seed(evaluate):
    engine = echo_engine()
    samples = evaluate([{"prompt": "a"}] * 2, engine, generation_config={"num_return_sequences": 2})
    assert samples[0]["generated_sequences"] == ["a", "a"]
    assert sorted(request.params.seed for request in engine.requests) == [42, 43, 44, 45]


def test_a_bad_sample_is_marked_and_the_others_run(evaluate):
    bad, good = evaluate([{"prompt": "word " * 9000}, {"prompt": "Hi"}])
    assert (bad["generated"], good["generated"], evaluate.summary.failed) == ("", "Hi", 1)
    assert "tokens" in bad["generation_error"]


def test_a_setting_that_the_engine_lacks_is_refused_by_name(evaluate):
    with pytest.raises(UnsupportedError, match="no_repeat_ngram_size"):
        evaluate([{"prompt": "Hi"}], generation_config={"no_repeat_ngram_size": 2})


@pytest.mark.parametrize("setting", ["tensor_parallel_size", "quantization"])
def test_a_misspelt_engine_is_refused_before_the_model_is_loaded(setting):
    overrides = {"runner": None, "generation_config": None, "model": {"model": "a/b", setting: 2}}
    with pytest.raises(InputError, match="did you mean 'vllm'"):
        run_evaluation("tensorrt.yaml", overrides=overrides, engine="vlm")


def test_an_interrupted_evaluation_resumes_and_leaves_no_stale_file(evaluate, pre):
    samples = [{"prompt": text} for text in "abc"]
    evaluate(samples[:1])
    with pytest.raises(InputError, match="another input"):
        evaluate(samples)
    dying = ScriptedEngine(lambda r: EngineError("gone") if pre.decode(echo(r)) == "b" else echo(r))
    with pytest.raises(EngineError):
        evaluate(samples, dying, overwrite=True)
    assert not list(Path("outputs").rglob("*.eval-generated.json"))
    assert [sample["generated"] for sample in evaluate(samples)] == list("abc")
    assert evaluate.summary.datasets["set"].resumed == 1
