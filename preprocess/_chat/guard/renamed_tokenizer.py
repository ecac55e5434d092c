"""A copy of a tokenizer in which the control tokens have secret names.

To the copy, `<|im_end|>` is ordinary text, and is tokenized together with the text around it.
Splitting the text there instead would add a space before each piece with a SentencePiece-style
tokenizer, and would not help where the base vocabulary also has the token.
"""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer


class RenamedTokenizer:
    """A tokenizer that no content can get a control id from. `controls` maps text to id."""

    def __init__(self, backend: Tokenizer, controls: Mapping[str, int]) -> None:
        secret = secrets.token_hex(8)
        self._names = {text: f"<{secret}x{token_id}>" for text, token_id in controls.items()}
        spec = json.loads(backend.to_str())
        spec |= {"truncation": None, "padding": None, "post_processor": None}
        self._rename_in_model(spec["model"])
        for token in spec["added_tokens"]:
            token["content"] = self._names.get(token["content"], token["content"])
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._tokenizer.add_special_tokens(
            sorted(set(self._names.values()) - {t["content"] for t in spec["added_tokens"]})
        )
        # Loading numbers the added tokens afresh, which closes any gaps between their ids.
        wanted = {token["content"]: token["id"] for token in spec["added_tokens"]}
        wanted |= {self._names[text]: token_id for text, token_id in controls.items()}
        self._original_ids = {self._tokenizer.token_to_id(text): i for text, i in wanted.items()}

    def encode(self, pieces: list[str]) -> list[int]:
        """The ids of pieces that alternate between ordinary text and a control token."""
        text = "".join(self._names[piece] if i % 2 else piece for i, piece in enumerate(pieces))
        ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._original_ids.get(token, token) for token in ids]

    def _rename_in_model(self, model: dict[str, Any]) -> None:
        names = self._names
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(text, text): i for text, i in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
            model["merges"] = [
                [left, right]
                for left, right in pairs
                if left not in names and right not in names and left + right not in names
            ]
