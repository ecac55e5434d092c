"""Scores on local tasks, against those of the harness's own `hf` model."""

import pytest

from promptwire import Bridge

pytestmark = pytest.mark.slow
LONG = " ".join(f"word {i}" for i in range(60))
DOCUMENTS = [
    {"text": text, "choices": ["Paris", "New York", "a small town"], "answer": i % 3}
    for i, text in enumerate(["The capital of France is", "Où est le café? ", "Hi", LONG])
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def leaves(value):
    return (
        [leaf for item in value for leaf in leaves(item)]
        if isinstance(value, list | tuple)
        else [value]
    )


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
def test_scores_and_responses_equal_those_of_the_hf_model(tiny_model, chat):
    import datasets
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from promptwire.integrations.lm_eval import PromptwireLM

    def load(**_):
        return datasets.DatasetDict(test=datasets.Dataset.from_list(DOCUMENTS))

    def evaluate(model):
        tasks = [
            {"task": name, "custom_dataset": load, "test_split": "test", **task}
            for name, task in TASKS.items()
        ]
        manager = TaskManager(include_defaults=False)
        report = simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, apply_chat_template=chat
        )
        samples = {
            name: leaves([row["resps"] for row in report["samples"][name]]) for name in TASKS
        }
        return report["results"], samples

    expected = evaluate(HFLM(tiny_model, device="cpu", dtype="float32", max_length=64))
    with Bridge(tiny_model, engine="transformers", dtype="float32", max_model_len=64) as bridge:
        found = evaluate(PromptwireLM(bridge))
    for ours, theirs in zip(found, expected, strict=True):
        for name in TASKS:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-3)
