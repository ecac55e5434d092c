"""The schema of an llm-jp-eval-inference config, with that tool's names and defaults."""

from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from promptwire._config.settings import (
    Count,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Probability,
)
from promptwire.inputs import InputError
from promptwire.inputs._values import check_keys, check_mapping, describe, join_path


def _int_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _as_texts(value: object) -> object:
    return [_int_as_text(item) for item in (value if isinstance(value, list) else [value])]


_Name: TypeAlias = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
_Texts: TypeAlias = Annotated[list[_Name], BeforeValidator(_as_texts)]
_Integer: TypeAlias = Annotated[int, BeforeValidator(lambda v: repr(v) if type(v) is bool else v)]


class Section(BaseModel):
    """A section of a config. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    def given(self) -> dict[str, object]:
        """The settings that the file sets to something other than null."""
        return {
            name: value
            for name, value in self
            if name in self.model_fields_set and value is not None
        }


class OpenSection(Section):
    """A section that accepts keys which it does not declare."""

    model_config = ConfigDict(extra="allow")


class Root(Section):
    runner: dict[str, object] | None = None
    model: dict[str, object] | None = None
    tokenizer: dict[str, object] | None = None
    generation_config: dict[str, object] | None = None
    tokenize_kwargs: dict[str, object] | None = None
    pipeline_kwargs: dict[str, object] | None = None
    apply_chat_template: bool = False
    reasoning_content_length: Count | None = None
    prompt_json_path: Annotated[_Texts, Field(min_length=1)]
    output_base_dir: _Name = "outputs"
    run_name: Annotated[_Name, BeforeValidator(_int_as_text)] | None = None
    wandb: dict[str, object] | None = None
    meta: dict[str, object] | None = None
    inference_result_info: dict[str, object] | None = None


class Tokenizer(Section):
    pretrained_model_name_or_path: _Name | None = None
    trust_remote_code: bool = False
    use_fast: bool = True
    padding_side: Literal["left", "right"] = "left"
    model_max_length: PositiveCount = 2048


class TokenizeKwargs(OpenSection):
    """Every other key is a variable of the chat template."""

    add_special_tokens: bool = True
    truncation: bool = False
    max_length: PositiveCount | None = None


class Runner(OpenSection):
    engine_dir: _Name | None = None
    tokenizer_dir: _Name | None = None
    max_seq_len: PositiveCount = 2048
    tp: PositiveCount = 1
    pp: PositiveCount = 1
    num_beams: PositiveCount = 1
    enable_chunked_context: bool = True
    kv_cache_enable_block_reuse: bool = True
    kv_cache_free_gpu_memory_fraction: Probability | None = None
    max_tokens_in_paged_kv_cache: PositiveCount | None = None
    end_id: Annotated[_Integer, Field(ge=-1)] | None = None
    stop_words: _Texts | None = None
    bad_words: _Texts | None = None
    lora_dir: _Name | None = None
    lora_task_uids: _Texts | None = None
    streaming: bool = False


class RunnerGeneration(Section):
    max_new_tokens: PositiveCount | None = None
    do_sample: bool = True
    num_return_sequences: PositiveCount = 1
    top_p: Annotated[NonNegative, Field(le=1)] = 0.9
    top_k: Count = 50
    temperature: NonNegative = 1.0
    repetition_penalty: Positive = 1.0
    length_penalty: Number = 1.0
    early_stopping: bool = False
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    no_repeat_ngram_size: Count | None = None
    random_seed: Count | None = None
    lora_uids: _Texts | None = None


class VllmModel(OpenSection):
    """Every other key is one of vLLM's own options."""

    model: _Name
    revision: _Name | None = None
    dtype: _Name = "bfloat16"
    trust_remote_code: bool = False
    max_model_len: PositiveCount | None = 4096
    gpu_memory_utilization: Probability = 0.9
    tensor_parallel_size: PositiveCount = 1
    pipeline_parallel_size: PositiveCount = 1
    enable_prefix_caching: bool = True
    reasoning_parser: str | None = None


class TransformersModel(Section):
    pretrained_model_name_or_path: _Name
    trust_remote_code: bool = False
    device_map: _Name = "auto"
    torch_dtype: _Name = "bfloat16"
    load_in_8bit: bool = False
    load_in_4bit: bool = False


_S = TypeVar("_S", bound=BaseModel)


def read_section(kind: type[_S], tree: object, path: str) -> _S:
    """Validate the section at the dotted name `path`. An empty one gets all the defaults."""
    fields = {} if tree is None else check_mapping(tree, path)
    if kind.model_config.get("extra") == "forbid":
        check_keys(fields, kind.model_fields, path, noun="setting")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        for step in first["loc"][:2]:
            if isinstance(step, int):
                path = f"{path}[{step}]"
            elif step in kind.model_fields:
                path = join_path(path, step)
        if first["type"] == "missing":
            raise InputError(f"{path} is missing") from None
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        value = f" is {describe(first['input'])}" if first["loc"] else ""
        raise InputError(f"{path}{value}: {reason[0].lower()}{reason[1:]}") from None
