"""Replaces each part that holds embeddings by a mark, which the template prints as text."""

from collections.abc import Mapping, Sequence

from promptwire.inputs import InputError
from promptwire.preprocess._chat.guard import new_embedding_mark
from promptwire.preprocess._chat.render.messages import Message, parts_by_index, text_part


def mark_embeddings(messages: Sequence[Message], path: str) -> tuple[list[Message], dict[str, str]]:
    """The messages with marks, and the path of the part that each mark stands for."""
    marked, paths = list(messages), {}
    for i, content in parts_by_index(messages).items():
        parts = list(content)
        for j, part in enumerate(parts):
            if part["type"] == "prompt_embeds":
                mark = new_embedding_mark()
                parts[j], paths[mark] = text_part(mark), f"{path}[{i}].content[{j}]"
        marked[i] = {**messages[i], "content": parts}
    return marked, paths


def check_marks(text: str, paths: Mapping[str, str]) -> None:
    """Refuse a rendering that does not have each mark once, in the order of the parts."""
    position = -1
    for mark, path in paths.items():
        if text.count(mark) != 1 or text.index(mark) < position:
            raise InputError(
                f"the chat template leaves out, repeats or moves the embeddings in {path}; "
                "put them in another message"
            )
        position = text.index(mark)
