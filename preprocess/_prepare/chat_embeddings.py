"""The inputs of a chat that has embeddings among its parts."""

from functools import reduce

from promptwire.inputs import EMBEDDING_ID, EmbedsInputs, InputError
from promptwire.inputs._checks import CheckedChat, CheckedTokens
from promptwire.inputs._system import Tensor, is_tensor
from promptwire.inputs._values import join_path
from promptwire.preprocess._prepare.embeddings import model_embeddings
from promptwire.preprocess._prepare.parts import ModelParts
from promptwire.preprocess._prepare.salt import with_salt


def chat_embeddings(parts: ModelParts, chat: CheckedChat, path: str) -> list[Tensor]:
    """The rows of each part of the chat that holds embeddings, checked against the model."""
    return [
        model_embeddings(rows, parts.model, f"{join_path(path, 'messages')}[{i}].content[{j}]")
        for i, message in enumerate(chat["messages"])
        if type(content := message.get("content")) is list
        for j, part in enumerate(content)
        if part["type"] == "prompt_embeds" and is_tensor(rows := part["data"])
    ]


def mix_embeddings(
    prompt: CheckedTokens, embeddings: list[Tensor], path: str, room: float
) -> EmbedsInputs:
    """Put each tensor in the place of one `EMBEDDING_ID` of a rendered chat.

    A chat that is longer than `room` is only measured, so it gets zeros that take no memory.
    """
    import torch

    if "multi_modal_data" in prompt:
        raise InputError(
            f"{join_path(path, 'messages')} has both embeddings and media, which cannot go in "
            "one prompt"
        )
    ids: list[int] = []
    starts: list[int] = []
    for token in prompt["prompt_token_ids"]:
        if token == EMBEDDING_ID:
            starts.append(len(ids))
            ids += [token] * len(embeddings[len(starts) - 1])
        else:
            ids.append(token)
    dtype = reduce(torch.promote_types, (rows.dtype for rows in embeddings))
    mixed = torch.zeros((), dtype=dtype).expand(len(ids), embeddings[0].shape[1])
    if len(ids) <= room:
        mixed = mixed.clone(memory_format=torch.contiguous_format)
        for start, rows in zip(starts, embeddings, strict=True):
            mixed[start : start + len(rows)] = rows
    inputs = EmbedsInputs(type="embeds", prompt_embeds=mixed, prompt_token_ids=ids)
    return with_salt(inputs, prompt.get("cache_salt"))
