"""The suites for models that take media."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageDraw

from promptwire.engine_bridge import Bridge, Result
from promptwire.inputs import ChatPrompt, Prompt, TextPrompt
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import Suite, greedy, refused_unless_declared

_QUESTION = {"type": "text", "text": "What colour is the circle?"}


def _circle(colour: str, size: tuple[int, int] = (96, 96)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((16, 16, 80, 80), fill=colour)
    return image


class VisionConformance(Suite):
    """The suite for a decoder-only model with images and a chat template, such as SmolVLM."""

    processor_options: ClassVar[Mapping[str, object]] = {}
    """The `mm_processor_kwargs` of every prompt."""
    _auto_class = "AutoModelForImageTextToText"

    def image_prompt(self, reference: Reference, images: Sequence[Image.Image]) -> TextPrompt:
        content = [*[{"type": "image"}] * len(images), _QUESTION]
        text = reference.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return {
            "prompt": text,
            "multi_modal_data": {"image": list(images)},
            "mm_processor_kwargs": self.processor_options,
        }

    def assert_sees(
        self, result: Result, tensors: Mapping[str, torch.Tensor], reference: Reference
    ) -> None:
        """Assert that the result is the greedy reply to its prompt ids and these media tensors."""
        reply = result.token_ids
        media = {
            name: torch.nn.functional.pad(value, (0, len(reply)))
            if name.endswith("token_type_ids")
            else value
            for name, value in tensors.items()
            if name not in ("input_ids", "attention_mask")
        }
        ids = torch.tensor([result.prompt_token_ids + reply])
        logits = reference.model(input_ids=ids, use_cache=False, **media).logits
        self.assert_greedy(result, logits[0, -len(reply) - 1 : -1])

    def assert_answers(
        self, result: Result, text: str, images: Sequence[Image.Image], reference: Reference
    ) -> None:
        tensors = reference.processor(
            text=text, images=list(images), return_tensors="pt", **self.processor_options
        )
        assert result.prompt_token_ids == tensors["input_ids"][0].tolist()
        self.assert_sees(result, tensors, reference)

    def test_two_images_reach_the_model_in_order(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        images = [_circle("red"), _circle("blue", (160, 96))]
        prompt = self.image_prompt(reference, images)
        with refused_unless_declared(bridge, "image"):
            result = bridge.complete(prompt, greedy(bridge, 3))
            self.assert_answers(result, prompt["prompt"], images, reference)

    def test_one_uuid_under_two_salts_is_two_images(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        with refused_unless_declared(bridge, "image", "cache_salt"):
            for colour in ("red", "green"):
                images = [_circle(colour)]
                prompt = self.image_prompt(reference, images)
                prompt["multi_modal_uuids"] = {"image": ["same"]}
                prompt["cache_salt"] = uuid.uuid4().hex
                result = bridge.complete(prompt, greedy(bridge, 2))
            self.assert_answers(result, prompt["prompt"], images, reference)

    def test_the_frames_of_a_video_reach_the_model(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        video = {"type": "video", "video": ([_circle("red"), _circle("blue")], 1.0)}
        prompt: ChatPrompt = {
            "messages": [{"role": "user", "content": [video, _QUESTION]}],
            "mm_processor_kwargs": self.processor_options,
        }
        # A model without video support takes the frames as images.
        inputs: Mapping[str, Any] = bridge.preprocessor.preprocess(prompt)
        with refused_unless_declared(bridge, *inputs["mm_hashes"]):
            result = bridge.complete(prompt, greedy(bridge, 2))
            self.assert_sees(result, inputs["mm_kwargs"], reference)


class SpeechConformance(Suite):
    """The suite for an encoder-decoder model that takes audio, such as Whisper."""

    _auto_class = "AutoModelForSpeechSeq2Seq"

    def test_each_clip_and_decoder_prompt_gets_the_reply_of_the_model(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        extractor = reference.processor.feature_extractor
        rate = extractor.sampling_rate
        seconds = np.arange(rate, dtype=np.float32) / rate
        clips = [np.sin(2 * np.pi * pitch * seconds * (1 + seconds)) / 2 for pitch in (200, 900)]
        start = reference.encode("")[:-1]
        starts = [start, start + reference.encode(" Well,", first=False)]
        prompts: list[Prompt] = [
            {
                "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (clip, rate)}},
                "decoder_prompt": ids,
            }
            for clip, ids in zip(clips, starts, strict=True)
        ]
        with refused_unless_declared(bridge, "encoder_decoder", "audio"):
            results = bridge.complete_batch(prompts, greedy(bridge, 3))
            for clip, ids, result in zip(clips, starts, results, strict=True):
                assert result.decoder_prompt_token_ids == ids
                features = extractor(clip, sampling_rate=rate, return_tensors="pt")
                logits = reference.decoder_logits(ids, result.token_ids, **features)
                self.assert_greedy(result, logits)
