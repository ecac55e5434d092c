"""Converts processed inputs to the inputs of vLLM's engine.

vLLM keeps the lists that it is given, and appends to some of them, so each is a copy.
"""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from vllm.v1.engine.async_llm import AsyncLLM

from promptwire.engine_bridge._engines.vllm.errors import error_text
from promptwire.engine_bridge._protocol import EngineRequest
from promptwire.inputs import (
    EMBEDDING_ID,
    EmbedsInputs,
    EncoderDecoderInputs,
    InputError,
    MultiModalEncDecInputs,
    MultiModalInputs,
    TokenInputs,
    UnsupportedError,
    ids_of,
)
from promptwire.inputs._checks import check_finite
from promptwire.inputs._system import common_prefix_length

EngineInput: TypeAlias = dict[str, Any]


def token_input(inputs: TokenInputs) -> EngineInput:
    return _salted({"type": "token", "prompt_token_ids": list(inputs["prompt_token_ids"])}, inputs)


class PromptBuilder:
    """Builds prompts in the processed form, which `AsyncLLM.generate` does not check again."""

    def __init__(self, llm: AsyncLLM, special_ids: Collection[int]) -> None:
        self._config = llm.model_config
        self._renderer = llm.renderer
        self._special_ids = sorted(special_ids)

    async def build(self, request: EngineRequest) -> EngineInput:
        inputs = request.inputs
        if "encoder" in inputs:
            return await self._encoder_decoder(inputs)
        if inputs["type"] == "token":
            return token_input(inputs)
        if inputs["type"] == "embeds":
            return await asyncio.to_thread(self._embeds, inputs, request)
        rendered = await self._render(_media_prompt(inputs))
        _check_expansion(inputs["prompt_token_ids"], rendered["prompt_token_ids"])
        return rendered

    def _embeds(self, inputs: EmbedsInputs, request: EngineRequest) -> EngineInput:
        rows, width = inputs["prompt_embeds"], self._config.get_inputs_embeds_size()
        # Rows of another width kill the engine.
        if rows.shape[-1] != width:
            raise InputError(f"prompt_embeds are {rows.shape[-1]} wide, but vLLM needs {width}")
        dtype = self._config.dtype
        if rows.dtype != dtype:
            rows = rows.to(dtype)
            check_finite(rows, "prompt_embeds", f" in {str(dtype).removeprefix('torch.')}")
        # Without ids, a repetition penalty would count an earlier request's at these positions.
        ids = ids_of(inputs)
        filler = self._filler(ids, request)
        prompt = {
            "type": "embeds",
            "prompt_embeds": rows.contiguous(),
            "prompt_token_ids": [filler if token == EMBEDDING_ID else token for token in ids],
            "is_token_ids": [token != EMBEDDING_ID for token in ids],
        }
        return _salted(prompt, inputs)

    def _filler(self, ids: list[int], request: EngineRequest) -> int:
        """The id to give embedding rows: one that is in the prompt anyway, or a special one."""
        if (present := max(ids)) != EMBEDDING_ID:
            return present
        stops = request.params.stop_token_ids
        return next((token for token in self._special_ids if token not in stops), 0)

    async def _encoder_decoder(self, inputs: EncoderDecoderInputs) -> EngineInput:
        encoder, decoder = inputs["encoder"], inputs["decoder"]
        if encoder["type"] != "multimodal":
            raise UnsupportedError(
                "vLLM takes only media on the encoder side; "
                'open the model with engine="transformers"'
            )
        ids = decoder["prompt_token_ids"]
        pair = {
            "encoder_prompt": _media_prompt(encoder),
            "decoder_prompt": {"prompt_token_ids": list(ids)},
        }
        rendered = await self._render(pair)
        # vLLM puts a second start token before a decoder prompt that opens with earlier context.
        rendered["decoder_prompt"]["prompt_token_ids"] = list(ids)
        return rendered

    async def _render(self, prompt: Mapping[str, object]) -> EngineInput:
        # vLLM's default media cache assumes that every rendered item reached the engine, so a
        # request that ended in between would break the next one with that item. `skip_mm_cache`
        # selects another cache, which does not assume that.
        try:
            (rendered,) = await self._renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except Exception as error:
            raise UnsupportedError(
                f"vLLM cannot process this media: {error_text(error)}"
            ) from error
        return rendered


def _media_prompt(inputs: MultiModalInputs | MultiModalEncDecInputs) -> EngineInput:
    """A prompt for vLLM's renderer, with unexpanded placeholders, since it expands them itself.

    vLLM shares a uuid's cache entry across salts. That is safe, as our hashes include the salt.
    """
    data = {modality: list(items) for modality, items in inputs["mm_data"].items()}
    if "video" in data:
        data["video"] = [
            (frames, {**metadata, "do_sample_frames": False}) for frames, metadata in data["video"]
        ]
    prompt = {
        "prompt_token_ids": list(inputs["unexpanded_token_ids"]),
        "multi_modal_data": data,
        "multi_modal_uuids": {modality: list(inputs["mm_hashes"][modality]) for modality in data},
        "mm_processor_kwargs": dict(inputs.get("mm_processor_kwargs", {})),
    }
    return _salted(prompt, inputs)


def _check_expansion(ours: list[int], theirs: list[int]) -> None:
    if ours != theirs:
        position = common_prefix_length(ours, theirs)
        raise UnsupportedError(
            f"vLLM expands this prompt's media to other ids than the model's processor does "
            f"({len(theirs)} ids against {len(ours)}, parting at position {position}); "
            'open the model with engine="transformers"'
        )


def _salted(prompt: EngineInput, inputs: Mapping[str, object]) -> EngineInput:
    if "cache_salt" in inputs:
        prompt["cache_salt"] = inputs["cache_salt"]
    return prompt
