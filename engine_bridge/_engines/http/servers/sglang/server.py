"""The `Server` for SGLang: its checks at connection, and the routes that control it."""

import dataclasses
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import ClassVar, Self

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MalformedReplyError
from promptwire.engine_bridge._engines.http.local_model import SAMPLE_TEXT, LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.http.servers.identity import check_tokenizer
from promptwire.engine_bridge._engines.http.servers.sglang import replies, requests
from promptwire.engine_bridge._engines.http.servers.sglang.generation import Generation
from promptwire.engine_bridge._engines.http.servers.sglang.plan import (
    MAX_TOP_LOGPROBS,
    ServerTraits,
)
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, InputError, SamplingParams

_UNTESTED = "promptwire has not been tested with that on SGLang"

SGLANG_SERVER = Capabilities(
    name="SGLang server",
    features=frozenset({"cache_salt", "cached_tokens", "update_weights", "reset_cache"}),
    parameters=frozenset(
        {
            *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "logit_bias"),
            *("presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs"),
        }
    ),
    max_logprobs=MAX_TOP_LOGPROBS,
    refusals={
        "repetition_penalty": "its penalty would not count the prompt's tokens",
        "bad_words": "it cannot ban a sequence of ids; logit_bias can discourage single ones",
        "allowed_token_ids": "it has no such parameter",
        "seed": (
            "a seed needs a CUDA server, and with speculative decoding also "
            "--enable-deterministic-inference"
        ),
        "logprobs_mode": "start it without SGLANG_RETURN_ORIGINAL_LOGPROB",
        **dict.fromkeys(
            ("structured_outputs", "lora_adapter", "embeds", "image", "audio", "video", "sleep"),
            _UNTESTED,
        ),
    },
)
"""The most that an SGLang server can do."""


@dataclasses.dataclass
class SglangServer:
    """A running SGLang server. `first_label` is what it calls the weights that it started with."""

    label: ClassVar[str] = "SGLang"
    owned_by: ClassVar[str] = "sglang"

    client: Client
    model: LocalModel
    capabilities: Capabilities
    traits: ServerTraits
    first_label: str | None
    concurrency: int = 64

    @classmethod
    async def correct_cards(cls, client: Client, cards: list[Json]) -> list[Json]:
        """Add the name that SGLang started with. After an update it lists the new folder."""
        if not cards or cards[0].get("owned_by") != cls.owned_by:
            return cards
        info = await client.query("/server_info")
        name, path = (read.required(info, key, str) for key in ("served_model_name", "model_path"))
        others = [card for card in cards if card["id"] != name]
        return [cards[0] | {"id": name, "root": path}, *others]

    @classmethod
    async def connect(
        cls, client: Client, card: Json, model: LocalModel, options: ServerOptions
    ) -> Self:
        if card.get("parent") is not None:
            raise EngineError(
                f"served_model_name names an adapter at {client.url}; give the base model's name"
            )
        await _check_tokenizer(client, model)
        info = await client.query("/server_info")
        if info.get("watermark_default_enabled") or info.get("watermark_enforce_all"):
            raise EngineError(
                f"{client.url} watermarks its replies, which changes what is sampled; "
                "start it without a default watermark"
            )
        traits = ServerTraits(
            scales_logprobs=await _scales_logprobs(client, model),
            streams_deltas=bool(read.optional(info, "incremental_streaming_output", bool)),
        )
        capabilities = dataclasses.replace(
            SGLANG_SERVER,
            parameters=SGLANG_SERVER.parameters - (set() if _applies_seeds(info) else {"seed"}),
            # A reply may have to be scored as a prompt, so the limit on prompts applies to both.
            max_model_len=read.count(info, "max_req_input_len", 1),
            logprobs_mode=model.logprobs_mode if traits.scales_logprobs else "raw",
        )
        return cls(client, model, capabilities, traits, read.optional(info, "weight_version", str))

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        mode = self.capabilities.logprobs_mode
        return Generation(request, self.client, self.model, mode, self.traits).outputs()

    async def weights_label(self) -> str | None:
        label = read.optional(await self.client.query("/model_info"), "weight_version", str)
        return None if label == self.first_label else label

    async def pause(self) -> None:
        # This mode frees the KV cache of the running requests, which is computed again later.
        await self._command("/pause_generation", {"mode": "retract"})

    async def load_weights(self, folder: Path, label: str) -> None:
        # If loading fails, the old label must not stay on weights that are partly new.
        loading = {"new_version": f"loading {label}", "abort_all_requests": False}
        await self._command("/update_weight_version", loading)
        update = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
        await self._command("/update_weights_from_disk", update)

    async def resume(self) -> None:
        await self._command("/continue_generation")

    async def reset_cache(self) -> None:
        # The server waits this many seconds to be idle. An aborted request may still be running.
        await self._command("/flush_cache?timeout=30")

    async def _command(self, path: str, body: Json | None = None) -> None:
        try:
            await self.client.command(path, body)
        except InputError as error:  # These routes report any failure as error 400.
            raise EngineError(str(error)) from None


async def _check_tokenizer(client: Client, model: LocalModel) -> None:
    text = {"prompt": SAMPLE_TEXT, "add_special_tokens": False}
    ids = {"tokens": list(model.sample_tokens), "skip_special_tokens": False}
    encoded = read.required(await client.query("/v1/tokenize", text), "tokens", list)
    decoded = ""
    if encoded == model.sample_text_ids:  # Another tokenizer may refuse our ids as out of range.
        decoded = read.required(await client.query("/v1/detokenize", ids), "text", str)
    check_tokenizer(client, model, encoded, decoded)


async def _scales_logprobs(client: Client, model: LocalModel) -> bool:
    """An environment variable decides this, so it takes a trial request.

    The bias makes one id certain before the temperature, and unlikely after it.
    """
    sampling = requests.sampling_fields(SamplingParams(temperature=1000), 1, ignore_eos=True)
    sampling["logit_bias"] = {model.sample_text_ids[0]: 1000}
    body = {"input_ids": model.sample_text_ids[:2], "sampling_params": sampling}
    reply = await client.call(requests.GENERATE, body | requests.logprob_fields(1, start=-1))
    if not (tokens := replies.sampled_tokens(reply, slice(1), 1, model.vocab_size)):
        raise MalformedReplyError("it has no token")
    return max(tokens[0].row.values()) < -1


def _applies_seeds(info: Json) -> bool:
    """Seeds need a kernel, and a CPU server that lacks it ends on the first one."""
    ignored = info.get("speculative_algorithm") and not info.get("enable_deterministic_inference")
    return info.get("device") == "cuda" and not ignored
