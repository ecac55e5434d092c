"""Refuses, before anything is sent, what an engine does not declare."""

import dataclasses
from collections.abc import Iterator

from promptwire.engine_bridge._protocol import (
    BRIDGE_PARAMETERS,
    Capabilities,
    Feature,
    LogprobsMode,
)
from promptwire.inputs import (
    ProcessorInputs,
    SamplingParams,
    UnsupportedError,
    changed_fields,
    prompt_side,
)
from promptwire.inputs._checks import MODALITIES
from promptwire.inputs._values import suggestion

_PHRASES: dict[Feature, str] = {
    "embeds": "take prompt_embeds",
    "mixed_embeds": "take ids and prompt_embeds in one context",
    "embeds_prompt_logprobs": "give prompt_logprobs for prompt_embeds",
    "encoder_decoder": "run encoder-decoder prompts",
    "image": "take image items",
    "audio": "take audio items",
    "video": "take video items",
    "token_type_ids": "generate from token_type_ids",
    "cache_salt": "keep caches apart by cache_salt",
    "score": "score pairs",
    "embed": "embed ids",
    "pin": "pin a session",
    "update_weights": "take new weights",
    "sleep": "sleep",
    "reset_cache": "reset its cache",
}


def require(capabilities: Capabilities, feature: Feature) -> None:
    if feature not in capabilities.features:
        raise _refusal(capabilities, feature, _PHRASES[feature])


def check_logprobs_mode(capabilities: Capabilities, wanted: LogprobsMode) -> Capabilities:
    """Refuse an engine that cannot give processed logprobs, if the caller asked for them.

    Raw logprobs are the default, so an engine that lacks those only has its `logprobs` refused.
    """
    if capabilities.logprobs_mode == wanted:
        return capabilities
    if wanted == "processed":
        advice = 'it gives raw ones, so leave logprobs_mode at "raw"'
        raise _refusal(capabilities, "logprobs_mode", "give processed logprobs", advice)
    reason = 'they would not be raw; open the bridge with logprobs_mode="processed"'
    return dataclasses.replace(
        capabilities,
        parameters=capabilities.parameters - {"logprobs"},
        refusals={"logprobs": reason, **capabilities.refusals},
    )


def _refusal(
    capabilities: Capabilities,
    name: str,
    action: str,
    advice: str = "bridge.capabilities lists what it can do with this model",
) -> UnsupportedError:
    reason = capabilities.refusals.get(name, advice)
    return UnsupportedError(f"the {capabilities.name} engine cannot {action}; {reason}")


def check_support(
    capabilities: Capabilities, inputs: ProcessorInputs, params: SamplingParams
) -> None:
    for feature in _features(inputs, params):
        require(capabilities, feature)
    if refused := sorted(
        changed_fields(params).keys() - BRIDGE_PARAMETERS - capabilities.parameters
    ):
        raise _refusal(capabilities, refused[0], f"apply {', '.join(refused)}")
    for key in params.extra_args:
        if key not in capabilities.extra_args:
            advice = suggestion(key, capabilities.extra_args)
            raise _refusal(capabilities, key, f"apply extra_args[{key!r}]", advice)
    most = capabilities.max_logprobs
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if most is not None and count is not None and count > most:
            raise UnsupportedError(
                f"{name} is {count}, but the {capabilities.name} engine gives at most {most}"
            )


def _features(inputs: ProcessorInputs, params: SamplingParams) -> Iterator[Feature]:
    if "encoder" in inputs:
        yield "encoder_decoder"
    side = prompt_side(inputs)
    if "cache_salt" in side:
        yield "cache_salt"
    if side["type"] == "embeds":
        yield "embeds"
        if "prompt_token_ids" in side:
            yield "mixed_embeds"
        if params.prompt_logprobs is not None:
            yield "embeds_prompt_logprobs"
    elif side["type"] == "multimodal":
        yield from (modality for modality in MODALITIES if side["mm_hashes"].get(modality))
    if "token_type_ids" in side or ("decoder" in inputs and "token_type_ids" in inputs["decoder"]):
        yield "token_type_ids"
