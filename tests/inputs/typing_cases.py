"""A user's code. mypy must report each line that ends in `# wrong`, and no other."""

from typing import assert_type

import numpy as np
import PIL.Image
import torch

from promptwire import (
    Bridge,
    EmbedsPrompt,
    EncoderDecoderInputs,
    InputPreprocessor,
    Prompt,
    SamplingParams,
    StreamingInput,
    TokensPrompt,
)


def narrow_a_prompt(prompt: Prompt) -> None:
    if isinstance(prompt, str | list):
        return
    if "prompt_embeds" in prompt:
        assert_type(prompt, EmbedsPrompt)
    elif "prompt_token_ids" in prompt:
        assert_type(prompt, TokensPrompt)
    else:
        prompt["prompt_embeds"]  # wrong


def narrow_inputs(pre: InputPreprocessor) -> None:
    inputs = pre.preprocess("Hi")
    inputs["prompt_token_ids"]  # wrong
    if "encoder" in inputs:
        assert_type(inputs, EncoderDecoderInputs)
    elif inputs["type"] == "embeds":
        assert_type(inputs["prompt_embeds"], torch.Tensor)
    else:
        assert_type(inputs["prompt_token_ids"], list[int])


def send(bridge: Bridge, image: PIL.Image.Image) -> None:
    assert_type(bridge.complete("Hi").text, str)
    bridge.complete([1, 2])
    bridge.complete({"prompt": "Hi", "cache_salt": None})
    bridge.complete({"prompt_token_ids": range(3)})
    bridge.complete({"prompt_token_ids": np.arange(3), "prompt": "a label"})
    bridge.complete({"prompt_embeds": torch.ones(1, 2)})
    bridge.complete({"encoder_prompt": "Hi", "decoder_prompt": None})
    bridge.complete({"encoder_prompt": {"prompt_token_ids": [1]}})
    bridge.complete({"prompt": "Hi", "multi_modal_data": {"image": [image, "a.png"]}})
    bridge.complete({"prompt": "", "multi_modal_data": {"audio": (np.zeros(9), 16000)}})
    bridge.complete({"messages": [{"role": "user", "content": "Hi"}]})
    bridge.complete({"data": object(), "data_format": "mine"})
    bridge.complete(bridge.preprocessor.preprocess("Hi"))
    bridge.generate(StreamingInput(text) for text in ("a", "b"))

    bridge.complete(3)  # wrong
    bridge.complete(b"Hi")  # wrong
    bridge.complete({})  # wrong
    bridge.complete({"prompt": 3})  # wrong
    bridge.complete({"prompt": "Hi", "cache_slat": "a"})  # wrong
    bridge.complete({"prompt_token_ids": ["a"]})  # wrong
    bridge.complete({"prompt_embeds": [1.0]})  # wrong
    bridge.complete({"prompt": "Hi", "decoder_prompt": "a"})  # wrong
    bridge.complete({"encoder_prompt": {"prompt_embeds": torch.ones(1, 2)}})  # wrong
    bridge.complete({"prompt": "Hi", "multi_modal_data": {"image": 3}})  # wrong
    bridge.complete("Hi", truncate="middle")  # wrong
    SamplingParams(temprature=0)  # wrong
    Bridge("model", engin="vllm")  # wrong
