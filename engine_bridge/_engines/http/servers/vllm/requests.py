"""Builds the requests for vLLM's server.

Every sampling field is sent, since the server fills in a missing one from the generation config.
"""

import base64
import hashlib
import io
import json

from promptwire.engine_bridge._engines.http.local_model import LocalModel
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.engine_bridge._engines.shared import MAX_TEMPERATURE, MIN_TEMPERATURE, check_tables
from promptwire.engine_bridge._protocol import Capabilities, EngineRequest
from promptwire.inputs import EMBEDDING_ID, EmbedsInputs, UnsupportedError, decoder_side, ids_of
from promptwire.inputs._system import Image

COMPLETIONS = "/v1/completions"
GENERATE = "/inference/v1/generate"


def check_request(request: EngineRequest, server: Capabilities, options: ServerOptions) -> None:
    """Refuse a request that the server would silently change."""
    params, inputs = request.params, decoder_side(request.inputs)
    if params.temperature != 0 and not MIN_TEMPERATURE <= params.temperature <= MAX_TEMPERATURE:
        raise UnsupportedError(
            f"temperature is {params.temperature}, "
            f"but vLLM takes only 0, or {MIN_TEMPERATURE} to {MAX_TEMPERATURE}"
        )
    if inputs["type"] == "embeds" and params.repetition_penalty != 1:
        # It would penalise whichever ids an earlier request left at the embeddings' positions.
        raise UnsupportedError("vLLM's server cannot apply repetition_penalty to prompt_embeds")
    if inputs["type"] != "multimodal":
        return
    asked, served = inputs.get("mm_processor_kwargs", {}), options.mm_processor_kwargs
    if asked != served:
        raise UnsupportedError(
            f"mm_processor_kwargs is {asked}, but vLLM's server applies only its own, taken to be "
            f"{served}; start it with --mm-processor-kwargs, and give the same as "
            "mm_processor_kwargs in engine_options and in each prompt"
        )
    if params.logprobs and params.logprobs == server.max_logprobs:
        raise UnsupportedError(
            f"logprobs is {params.logprobs}, but with images this server gives at most "
            f"{params.logprobs - 1}; raise its --max-logprobs"
        )


def encode_request(
    request: EngineRequest, model: LocalModel, name: str, stream: bool
) -> tuple[str, bytes]:
    """Return the route for these inputs and the encoded body. Slow for images and embeddings."""
    inputs, sampling = decoder_side(request.inputs), _sampling(request, model)
    body: Json = {"model": name, "stream": stream, "return_token_ids": True}
    if stream:
        body["stream_options"] = {"include_usage": True}
    else:
        sampling["prompt_logprobs"] = request.params.prompt_logprobs
    if "cache_salt" in inputs:
        # The server takes at most 128 characters, and none of @, / and \.
        body["cache_salt"] = hashlib.sha256(inputs["cache_salt"].encode()).hexdigest()
    if inputs["type"] == "multimodal":
        if sampling["logprobs"]:
            # This route uses one of the top entries for the sampled id, however unlikely it is.
            sampling["logprobs"] += 1
        images = zip(inputs["mm_data"]["image"], inputs["mm_hashes"]["image"], strict=True)
        body |= {
            "token_ids": inputs["unexpanded_token_ids"],
            "content_parts": [
                {"type": "image_url", "url": _data_url(image), "uuid": key} for image, key in images
            ],
            "sampling_params": sampling,
        }
        return GENERATE, json.dumps(body).encode()
    body |= sampling | {"return_tokens_as_token_ids": True, "add_special_tokens": False}
    if inputs["type"] == "embeds":
        body["prompt_embeds"] = _encode_embeddings(inputs, model)
    else:
        body["prompt"] = inputs["prompt_token_ids"]
    return COMPLETIONS, json.dumps(body).encode()


def _sampling(request: EngineRequest, model: LocalModel) -> Json:
    params = request.params
    bad_words = [word for word in params.bad_words if word.strip()]
    biases = {**params.logit_bias, **dict.fromkeys(_missed_ids(request, bad_words, model), -100.0)}
    # The server counts the spellings of bad words itself, and refuses too many.
    check_tables(request, len(biases))
    fields: Json = {
        "max_tokens": request.max_tokens,
        "min_tokens": params.min_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": min(params.top_k, 2**31 - 1),
        "min_p": params.min_p,
        "seed": params.seed,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        # The model's end tokens are among the stop ids, unless the caller ignores them.
        "ignore_eos": True,
        "stop_token_ids": params.stop_token_ids,
        "logit_bias": biases or None,
        "bad_words": bad_words,
        "logprobs": params.logprobs,
    }
    if params.allowed_token_ids is not None:
        fields["allowed_token_ids"] = params.allowed_token_ids
    if params.structured_outputs is not None:
        given = vars(params.structured_outputs).items()
        fields["structured_outputs"] = {name: value for name, value in given if value is not None}
    return fields


def _missed_ids(request: EngineRequest, words: list[str], model: LocalModel) -> list[int]:
    """The single-token spellings of bad words that the server would not ban.

    The server takes bad words only as text. It bans a word with a leading space only if that
    spelling has as many tokens as the bare word. A missed spelling of several tokens is refused.
    """
    covered = set()
    for word in words:
        bare, spaced = model.encode(word.lstrip()), model.encode(f" {word.lstrip()}")
        covered.add(tuple(bare))
        if len(bare) == len(spaced) and bare[:1] != spaced[:1]:
            covered.add(tuple(spaced))
    missed = [ids for ids in request.bad_words_ids if ids not in covered]
    single = {ids[0] for ids in request.bad_words_ids if len(ids) == 1}
    for ids in missed:
        if single.isdisjoint(ids):
            raise UnsupportedError(
                f"vLLM's server cannot ban {model.decode(ids)!r} of bad_words: it has "
                f"{len(ids)} tokens, and the server would ban only another spelling of it"
            )
    return [ids[0] for ids in missed if len(ids) == 1]


def _data_url(image: Image) -> str:
    """Encode losslessly, so that the server gets exactly the pixels that were hashed."""
    bare = image.copy()
    bare.info = {}
    file = io.BytesIO()
    bare.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getbuffer()).decode()}"


def _encode_embeddings(inputs: EmbedsInputs, model: LocalModel) -> str:
    """Serialize the embeddings. No route mixes them with ids, so any ids are embedded here."""
    import torch

    # Saving a view would save the whole underlying tensor.
    rows = inputs["prompt_embeds"].clone(memory_format=torch.contiguous_format)
    ids = torch.tensor(ids_of(inputs))
    if (is_id := ids != EMBEDDING_ID).any():
        rows = rows.float()
        rows[is_id] = model.embed(ids[is_id].tolist())
    file = io.BytesIO()
    torch.save(rows, file)
    return base64.b64encode(file.getbuffer()).decode()
