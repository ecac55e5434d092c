"""The training example of a session's context."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from promptwire.inputs import InputError, ids_of
from promptwire.preprocess._prepare import Context, Pipeline
from promptwire.preprocess._training.example import NO_MESSAGE, TrainingExample

if TYPE_CHECKING:
    from promptwire.preprocess._chat import ChatState


def context_example(
    pipeline: Pipeline,
    context: Context,
    loss_mask: Sequence[bool],
    logprobs: Sequence[float],
    policy_versions: Sequence[str | None],
) -> TrainingExample:
    """The example of a context that has ids. Each sequence has an entry for each of them."""
    if (inputs := context.inputs) is None:
        raise InputError("the session is empty, so it has nothing to train on")
    ids = ids_of(inputs)
    mm_kwargs = {}
    if inputs["type"] == "multimodal":
        # The tensors are made again, so that the example shares none with the session.
        bare = inputs.copy()
        bare.pop("mm_kwargs", None)
        mm_kwargs = pipeline.media.recheck(bare, path="", with_tensors=True)["mm_kwargs"]
    elif "token_type_ids" in inputs:
        import torch

        mm_kwargs = {"token_type_ids": torch.tensor([inputs["token_type_ids"]])}
    message_index = [NO_MESSAGE] * len(ids)
    if context.chat is not None:
        for index, span in _reply_spans(context.chat, ids, loss_mask):
            message_index[span.start : span.stop] = [index] * len(span)
    return TrainingExample(
        token_ids=list(ids),
        loss_mask=list(map(bool, loss_mask)),
        message_index=message_index,
        mm_kwargs=mm_kwargs,
        logprobs=list(logprobs),
        policy_versions=list(policy_versions),
    )


def _reply_spans(
    state: "ChatState", ids: list[int], loss_mask: Sequence[bool]
) -> Iterator[tuple[int, range]]:
    """The index of each reply's message, and the positions of its ids."""
    replies = [*state.replies, *([(len(state.messages), state.reply)] if state.reply else [])]
    cursor = 0
    for index, reply in replies:
        wanted = list(reply.ids)
        for start in range(cursor, len(ids)) if wanted else ():
            stop = start + len(wanted)
            if ids[start] == wanted[0] and ids[start:stop] == wanted and any(loss_mask[start:stop]):
                yield index, range(start, stop)
                cursor = stop
                break
