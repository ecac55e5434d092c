"""Decides how a request gets its usual meaning on SGLang, and refuses it if it cannot."""

import dataclasses

from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._protocol import LogprobsMode
from promptwire.inputs import SamplingParams, UnsupportedError

MAX_TOP_LOGPROBS = 256
"""The server has no limit of its own, and builds the lists of a whole prompt in memory."""

# Below this range the server is greedy. Far above it, a banned id's logit would become NaN.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e6


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerTraits:
    """How one server was started."""

    scales_logprobs: bool
    """Its logprobs are divided by the temperature. Penalties and biases are in them either way."""
    streams_deltas: bool
    """An event has only the new ids. Otherwise it repeats the whole reply."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What has to be done here for one request."""

    ignore_eos: bool
    """The server must not stop at its end tokens. It then ignores our stop ids too."""
    filters: bool
    """The filters are computed again here, from the `top_k` likeliest ids at each step."""
    rescores: bool
    """The stream's logprobs are not raw, so the reply is scored as a prompt."""
    can_restart: bool
    """A new request can continue the reply. Its penalties would not count the earlier ids."""


def plan_request(
    params: SamplingParams, model: LocalModel, mode: LogprobsMode, traits: ServerTraits
) -> Plan:
    """Raises `UnsupportedError` for a request that the server would silently change."""
    temperature, stops = params.temperature, set(params.stop_token_ids)
    if temperature != 0 and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise UnsupportedError(
            f"temperature is {temperature}, "
            f"but SGLang takes only 0, or {_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}"
        )
    ignore_eos = not stops.issuperset(model.end_ids)
    bans_stops = bool(params.min_tokens and stops)
    if bans_stops and ignore_eos:
        raise UnsupportedError(
            "SGLang cannot apply min_tokens to stop_token_ids with ignore_eos, "
            "because it would hold back the model's end tokens too; leave one of them out"
        )
    if bans_stops and len(stops) >= model.vocab_size:
        raise UnsupportedError("min_tokens and stop_token_ids leave SGLang no id to sample")

    penalises = bool(params.presence_penalty or params.frequency_penalty)
    is_scaled = traits.scales_logprobs and temperature not in (0, 1)
    is_raw = not (is_scaled or penalises or bans_stops or params.logit_bias)
    wanted = None if params.logprobs is None else mode
    return Plan(
        ignore_eos=ignore_eos,
        filters=_needs_filters(params, wanted, penalises),
        rescores=wanted == "raw" and not is_raw,
        can_restart=not penalises,
    )


def _needs_filters(params: SamplingParams, wanted: LogprobsMode | None, penalises: bool) -> bool:
    if params.temperature == 0:
        return False
    cuts_first = bool(params.top_k or params.min_p)
    # The server takes top_p of the whole distribution, and we of what the other filters left.
    if params.top_p < 1 and cuts_first:
        purpose = "apply top_p after top_k or min_p"
        if penalises:
            raise UnsupportedError(
                f"SGLang cannot {purpose} together with presence_penalty or frequency_penalty; "
                "leave out top_p or the penalties"
            )
    elif wanted == "processed" and (params.top_p < 1 or cuts_first):
        purpose = "give processed logprobs with top_k, top_p or min_p"
    else:
        return False
    if not 0 < params.top_k <= MAX_TOP_LOGPROBS:
        raise UnsupportedError(
            f"SGLang can {purpose} only if top_k is from 1 to {MAX_TOP_LOGPROBS}"
        )
    return True
