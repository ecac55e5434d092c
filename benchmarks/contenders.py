"""Each library's usual way from a batch, a chat or an image prompt to ids."""

import functools
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
T5 = "google/flan-t5-small"
BERT = "google-bert/bert-base-uncased"

US = "promptwire"
VLLM = "vLLM"
VLLM_FAST = "vLLM + fastokens"
TRANSFORMERS = "transformers"
RENDERERS = "renderers"
BARE = "bare fastokens"

Messages = list[dict[str, str]]


class Promptwire:
    def __init__(self, model: str) -> None:
        from promptwire import InputPreprocessor

        self.pre = InputPreprocessor.from_pretrained(model)

    def batch(self, texts: list[str]) -> Any:
        return self.pre.preprocess_batch(texts)

    def prompt(self, prompt: Any) -> Any:
        return self.pre.preprocess(prompt)

    def chat(self, messages: Messages) -> Any:
        return self.pre.preprocess({"messages": messages})

    def image(self, text: str, image: Any) -> Any:
        return self.pre.preprocess({"prompt": text, "multi_modal_data": {"image": image}})


class Vllm:
    """vLLM's renderer, called as its `LLM` class calls it. The environment switches fastokens."""

    def __init__(self, model: str) -> None:
        from vllm.config import DeviceConfig, ModelConfig, VllmConfig
        from vllm.renderers import ChatParams, renderer_from_config

        config = VllmConfig(
            model_config=ModelConfig(model=model, dtype="float32", enforce_eager=True),
            device_config=DeviceConfig(device="cpu"),
        )
        self._renderer = renderer_from_config(config)
        options = {"add_generation_prompt": True, "tokenize": False}
        self._chat_params = ChatParams(chat_template_kwargs=options)

    def batch(self, texts: list[str]) -> Any:
        return self._renderer.render_cmpl([{"prompt": text} for text in texts])

    def prompt(self, prompt: Any) -> Any:
        return self._renderer.render_cmpl([prompt])[0]

    def chat(self, messages: Messages) -> Any:
        return self._renderer.render_chat([messages], self._chat_params)[1][0]

    def image(self, text: str, image: Any) -> Any:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        return self._renderer.render_cmpl([prompt])[0]


class Transformers:
    def __init__(self, model: str) -> None:
        from transformers import AutoProcessor, AutoTokenizer

        loader = AutoProcessor if model == SMOLVLM else AutoTokenizer
        self._call = loader.from_pretrained(model)

    def batch(self, texts: list[str]) -> Any:
        return self._call(texts)["input_ids"]

    def chat(self, messages: Messages) -> Any:
        return self._call.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    def image(self, text: str, image: Any) -> Any:
        return self._call(text=text, images=[image], return_tensors="pt")["input_ids"][0].tolist()


class Renderers:
    def __init__(self, model: str) -> None:
        from renderers import create_renderer
        from transformers import AutoTokenizer

        self.renderer = create_renderer(AutoTokenizer.from_pretrained(model))

    def chat(self, messages: Messages) -> Any:
        return self.renderer.render_ids(messages, add_generation_prompt=True)


class BareFastokens:
    """Lists of ids with no check at all: a floor, not a peer."""

    def __init__(self, model: str) -> None:
        import fastokens
        from transformers import AutoTokenizer

        spec = AutoTokenizer.from_pretrained(model).backend_tokenizer.to_str()
        self._fast = fastokens.Tokenizer.from_json_str(spec)

    def batch(self, texts: list[str]) -> Any:
        return [encoding.ids for encoding in self._fast.encode_batch(texts)]


_CLASSES = {
    US: Promptwire,
    VLLM: Vllm,
    VLLM_FAST: Vllm,
    TRANSFORMERS: Transformers,
    RENDERERS: Renderers,
    BARE: BareFastokens,
}


@functools.cache
def load(name: str, model: str) -> Any:
    return _CLASSES[name](model)


def ids_of(result: Any) -> list[int]:
    """The ids in any contender's result for one prompt."""
    if isinstance(result, dict):
        result = result.get("encoder", result)["prompt_token_ids"]
    return list(result)
