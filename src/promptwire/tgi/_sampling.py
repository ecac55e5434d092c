"""Converts TGI's parameters to `SamplingParams`."""

import secrets
from collections.abc import Mapping

from promptwire.engine_bridge import Capabilities
from promptwire.inputs import InputError, SamplingParams, UnsupportedError
from promptwire.inputs._values import check_keys
from promptwire.tgi._request import GenerateRequest, Parameters

TGI_DEFAULTS = SamplingParams(temperature=0, max_tokens=1024)

_SAME_NAME = ("temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty")


def sequence_params(
    request: GenerateRequest,
    defaults: SamplingParams,
    capabilities: Capabilities,
    adapters: Mapping[str, str],
    *,
    max_tokens: int,
) -> list[SamplingParams]:
    """The parameters of each of the `best_of` sequences."""
    asked = request.parameters
    if defaults.n != 1:
        raise UnsupportedError(f"TGI gives one reply, but the defaults ask for {defaults.n}")
    fields: dict[str, object] = {
        name: value for name in _SAME_NAME if (value := getattr(asked, name)) is not None
    }
    if asked.do_sample or _implies_sampling(asked):
        fields.setdefault("temperature", defaults.temperature or 1.0)
    elif asked.do_sample is False or defaults.temperature == 0:
        fields["temperature"] = 0
    if asked.adapter_id is not None:
        # A request may only name a configured adapter, so its text is never used as a path.
        check_keys([asked.adapter_id], adapters, noun="adapter_id")
        fields["lora_adapter"] = adapters[asked.adapter_id]
    params = defaults.replace(
        **fields,
        max_tokens=max_tokens,
        min_tokens=min(defaults.min_tokens, max_tokens),
        stop=asked.stop or defaults.stop,
        include_stop_str_in_output=True,
        skip_special_tokens=True,
        logprobs=_logprobs(asked, capabilities, stream=request.stream),
        prompt_logprobs=0 if asked.decoder_input_details else None,
        structured_outputs=asked.grammar or defaults.structured_outputs,
        extra_args=_extra_args(asked, defaults, capabilities),
    )
    if params.temperature == 0:
        if asked.best_of > 1:
            raise InputError("best_of above 1 needs sampling; set do_sample or a temperature")
        return [params.replace(seed=None)]
    seed = defaults.seed if asked.seed is None else asked.seed
    if seed is None and "seed" not in capabilities.parameters:
        return [params] * asked.best_of
    # The client is told a random seed, so keep it small enough for any engine and JSON reader.
    first = secrets.randbelow(2**30) if seed is None else seed % 2**64
    return [params.replace(seed=(first + i) % 2**64) for i in range(asked.best_of)]


def _implies_sampling(asked: Parameters) -> bool:
    # To TGI a temperature of 1 is as good as none, except that it permits `best_of`.
    has_temperature = asked.temperature and (asked.temperature != 1 or asked.best_of > 1)
    return any((has_temperature, asked.top_k, asked.top_p, asked.typical_p))


def _logprobs(asked: Parameters, capabilities: Capabilities, *, stream: bool) -> int | None:
    if asked.top_n_tokens or asked.best_of > 1:
        return asked.top_n_tokens
    # In details and streams a logprob may be null, so an engine without logprobs still answers.
    return 0 if (asked.details or stream) and "logprobs" in capabilities.parameters else None


def _extra_args(
    asked: Parameters, defaults: SamplingParams, capabilities: Capabilities
) -> dict[str, object]:
    extra_args = dict(defaults.extra_args)
    for name, value, off in (("typical_p", asked.typical_p, 1), ("watermark", asked.watermark, 0)):
        if value == off:
            extra_args.pop(name, None)
        elif value is not None:
            if name not in capabilities.extra_args:
                raise UnsupportedError(f"the {capabilities.name} engine cannot apply {name}")
            extra_args[name] = value
    return extra_args
