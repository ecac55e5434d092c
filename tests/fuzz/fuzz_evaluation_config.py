"""Fuzz the readers of evaluation configs and prompt files. Needs `pip install atheris`.

    python tests/fuzz/fuzz_evaluation_config.py "$(mktemp -d)" -max_total_time=120

The first argument is a folder for the corpus. A finding belongs in tests/promptwire/evaluation.
"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris

PARTS = ["promptwire.evaluation", "promptwire._config", "promptwire.inputs"]
with atheris.instrument_imports(include=PARTS):
    from promptwire._config.settings import parse_settings
    from promptwire.evaluation._bridge import engine_options
    from promptwire.evaluation._config import config_of
    from promptwire.evaluation._datasets import dataset_of
    from promptwire.inputs import InputError, UnsupportedError
    from promptwire.inputs._json import dump, parse

DATA = Path(__file__).parents[1] / "data" / "evaluation"
SEEDS = [
    b"runner: {num_beams: 2, end_id: 1, lora_dir: a, lora_task_uids: [0], bad_words: [b]}",
    b"runner: &r {max_tokens_in_paged_kv_cache: 9, streaming: true}\nmeta: *r",
    b"generation_config: {top_p: 0.5, top_k: 1, random_seed: 1, length_penalty: 1e3}",
    b"model: {model: m, dtype: half, quantization: fp8}\n"
    b"generation_config: {n: 2, best_of: 2, stop: [a], max_tokens: 1, logit_bias: {1: 1}}",
    b"model: {pretrained_model_name_or_path: m, device_map: auto}\n"
    b"pipeline_kwargs: {batch_size: 1}\ngeneration_config: {do_sample: true, eos_token_id: [1]}",
    b"apply_chat_template: true\ntokenizer: {model_max_length: 9}\n"
    b"tokenize_kwargs: {truncation: true, enable_thinking: false}",
]


def read(data):
    """Any bytes give one of our errors, or settings that can be written beside the results."""
    with suppress(InputError):
        dump(dataset_of(parse(data, "the file", allow_nan=True)).tree, allow_nan=True).encode()
    with suppress(InputError, UnsupportedError):
        config = config_of({"prompt_json_path": "*"} | parse_settings(data, "YAML", "the file"))
        dump(config.tree, allow_nan=True).encode()
        for engine in ("vllm", "transformers", None):
            engine_options(config.settings, engine)


if __name__ == "__main__":
    files = [path.read_bytes() for path in DATA.rglob("*.*")]
    for i, seed in enumerate(SEEDS + files):
        Path(sys.argv[1], f"seed-{i}").write_bytes(seed)
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
