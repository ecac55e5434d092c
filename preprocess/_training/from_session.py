"""The training example of a session's context."""

from collections.abc import Sequence

from promptwire.inputs import InputError, ids_of
from promptwire.preprocess._prepare import Context, Pipeline
from promptwire.preprocess._training.example import NO_MESSAGE, TrainingExample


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
        from promptwire.preprocess._training.spans import session_spans

        for start, stop, index in session_spans(pipeline, inputs, context.chat.entries, loss_mask):
            message_index[start:stop] = [index] * (stop - start)
    return TrainingExample(
        token_ids=list(ids),
        loss_mask=list(map(bool, loss_mask)),
        message_index=message_index,
        mm_kwargs=mm_kwargs,
        logprobs=list(logprobs),
        policy_versions=list(policy_versions),
    )
