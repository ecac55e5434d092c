"""The training example of a finished chat."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, cast, get_args

from promptwire.inputs import (
    ContextLengthError,
    InputError,
    MultiModalInputs,
    TokenInputs,
    UnsupportedError,
)
from promptwire.inputs._checks import CheckedChat, CheckedRequest, CheckedTokens
from promptwire.inputs._values import describe
from promptwire.preprocess._prepare import (
    Budget,
    Pipeline,
    Side,
    budget_for,
    build_inputs,
    check_tokenized,
)
from promptwire.preprocess._training.example import NO_MESSAGE, TrainingExample

TrainOn: TypeAlias = Literal["assistant", "last_assistant", "all"]


def chat_example(
    pipeline: Pipeline,
    checked: CheckedRequest,
    train_on: TrainOn,
    max_length: int | None,
    truncate: Side | None,
) -> TrainingExample:
    """See `InputPreprocessor.training_example`."""
    if not isinstance(train_on, str) or train_on not in get_args(TrainOn):
        raise InputError(
            f'train_on must be "assistant", "last_assistant" or "all", not {describe(train_on)}'
        )
    budget = budget_for(pipeline.model.max_model_len, max_length, truncate)
    with pipeline.rollback_on_error():
        chat = finished_chat(pipeline, checked)
        kept = list(range(len(chat["messages"])))
        try:
            return _example(pipeline, chat, kept, train_on, budget)
        except ContextLengthError:
            # This drops turns exactly as `preprocess` does, or raises its error.
            shorter = pipeline.prepare(
                chat, max_length=max_length, truncate=truncate, with_tensors=False
            ).chat_prompt
        assert shorter is not None
        return _example(pipeline, shorter, _kept_indexes(chat, shorter), train_on, budget)


def finished_chat(pipeline: Pipeline, checked: CheckedRequest) -> CheckedChat:
    """The chat that a request is or that its plugin makes, with no generation prompt."""
    if pipeline.model.is_encoder_decoder:
        raise UnsupportedError(
            "an encoder-decoder model has no training examples, since its labels are not a part "
            "of its input; preprocess the input and the target apart"
        )
    request, _ = pipeline.run_plugin(checked, "")
    if "messages" not in request:
        raise InputError('a training example is made from a chat; give it as {"messages": [...]}')
    if request.get("add_generation_prompt"):
        raise InputError("a training example has no generation prompt; drop add_generation_prompt")
    chat = cast(CheckedChat, request.copy())
    chat["add_generation_prompt"] = False
    if chat.get("tool_choice") != "none":
        # A forced choice only shapes the reply to come, and there is none.
        chat.pop("tool_choice", None)
    return chat


def _example(
    pipeline: Pipeline, chat: CheckedChat, indexes: Sequence[int], train_on: TrainOn, budget: Budget
) -> TrainingExample:
    """The example of a chat that fits. `indexes` has each message's index in the caller's chat."""
    from promptwire.preprocess._training.spans import chat_spans

    chunk = pipeline.chat.read(chat)
    for path in chunk.embedding_paths.values():
        raise InputError(f"{path} holds embeddings, but a training example is made of token ids")
    with chunk.locating_errors():
        text = chunk.render()
    salt = chat.get("cache_salt")
    ids = chunk.template.encoder.encode(text, trusted=chunk.trusted, cache=True, salt=salt)
    rendered = pipeline.chat.with_bos(ids)
    inputs = _inputs(pipeline, chunk.prompt(rendered), budget)
    placeholders = dict(pipeline.media.placeholders.values()) if "mm_data" in inputs else {}

    replies = [i for i, message in enumerate(chunk.messages) if message["role"] == "assistant"]
    trained = set(replies[-1:] if train_on == "last_assistant" else replies)
    mask, message_index = [train_on == "all"] * len(rendered), [NO_MESSAGE] * len(rendered)
    shift = len(rendered) - len(ids)
    for start, stop, index in chat_spans(chunk, text, ids, placeholders):
        span = slice(shift + start, shift + stop)
        message_index[span] = [indexes[index]] * (stop - start)
        if index in trained:
            mask[span] = [True] * (stop - start)
    if True not in mask:
        where = " in the turns that fit" if indexes[-1] >= len(indexes) else ""
        raise InputError(
            f"{chunk.path} has no assistant's reply to train on{where}; leave this chat out, or "
            'pass train_on="all"'
        )

    if inputs["type"] == "multimodal":
        media_ids = set(placeholders.values())
        sources = _rendered_positions(inputs, rendered, media_ids)
        mask = [mask[i] and rendered[i] not in media_ids for i in sources]
        message_index = [message_index[i] for i in sources]
    return TrainingExample(
        token_ids=inputs["prompt_token_ids"],
        loss_mask=mask,
        message_index=message_index,
        mm_kwargs=inputs["mm_kwargs"] if inputs["type"] == "multimodal" else {},
        logprobs=[0.0] * len(mask),
        policy_versions=[None] * len(mask),
    )


def _inputs(
    pipeline: Pipeline, prompt: CheckedTokens, budget: Budget
) -> TokenInputs | MultiModalInputs:
    """A rendered chat with its media expanded. It is never truncated."""
    ids = prompt["prompt_token_ids"]
    check_tokenized(pipeline, ids, "")
    inputs = build_inputs(pipeline, prompt, ids, "", True, budget.room)
    if (length := len(inputs["prompt_token_ids"])) > budget.room:
        raise budget.exceeded(length, "")
    return inputs


def _kept_indexes(chat: CheckedChat, shorter: CheckedChat) -> list[int]:
    """The index in `chat` of each message that truncation kept. It keeps the very objects."""
    indexes, wanted = [], list(shorter["messages"])
    for i, message in reversed(list(enumerate(chat["messages"]))):
        if wanted and message is wanted[-1]:
            indexes.append(i)
            wanted.pop()
    return indexes[::-1]


def _rendered_positions(
    inputs: MultiModalInputs, rendered: list[int], placeholders: set[int]
) -> list[int]:
    """For each expanded id, the position that it came from: its own, or its placeholder's."""
    ids, sources = inputs["prompt_token_ids"], list[int]()
    slots = iter([i for i, token in enumerate(rendered) if token in placeholders])
    ranges = sorted(span for spans in inputs["mm_placeholders"].values() for span in spans)
    slot, cursor = -1, 0
    for offset, length in [*ranges, (len(ids), 0)]:
        # An item's range may have taken in the ids beside its placeholder, so this searches.
        if text := ids[len(sources) : offset]:
            while rendered[cursor : cursor + len(text)] != text and cursor < len(rendered):
                cursor += 1
            sources += range(cursor, cursor + len(text))
            cursor += len(text)
        # Items with no text between them are of one message, and may be one video's frames.
        if length and (text or slot < 0):
            slot = next(position for position in slots if position >= cursor)
        cursor = max(cursor, slot + 1)
        sources += [slot] * length
    return sources
