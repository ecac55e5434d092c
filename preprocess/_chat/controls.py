"""Control tokens, and the masking that keeps content from spelling them.

Content cannot be searched for control tokens alone: a template joins, trims and edits it, and a
token can form from the pieces. So the first and last character of every control token is masked
wherever it occurs in untrusted content. In the *masked text* that the template then renders, a
token that is spelt out is the template's own.
"""

import re
import secrets
import string
from collections.abc import Iterable, Mapping
from typing import Any

from promptwire.preprocess._tokenize import TextTokenizer

# Digits pass through escaping and changes of case. The only 9 is the first one, so that digits
# beside a mask cannot be read as a part of it.
_MASK = "9" + "".join(secrets.choice("012345678") for _ in range(13))
_NEVER_MASKED = string.digits + string.whitespace
_BARRED_MARKER = re.compile(r"<[|｜].+>|<.+[|｜]>")


class ControlTokens:
    """The tokens that only a template may write."""

    def __init__(self, tokenizer: TextTokenizer, template: str, extra: Mapping[str, int]) -> None:
        self.ids: dict[str, int] = {**_find(tokenizer, template), **extra}
        self.texts: dict[int, str] = {token_id: text for text, token_id in self.ids.items()}
        self.pattern = re.compile(f"({_any_of(self.ids)})" if self.ids else "((?!))")
        cores = [text.strip(_NEVER_MASKED) for text in self.ids]
        edges = sorted({core[end] for core in cores for end in (0, -1)})
        self._masks = {edge: f"{_MASK}{i:04o}" for i, edge in enumerate(edges)}

    def find(self, text: str) -> list[str]:
        """The control tokens that the text spells, in order."""
        return self.pattern.findall(text)

    def split(self, text: str) -> list[str]:
        """Text at the even places, and control tokens at the odd ones."""
        return self.pattern.split(text)

    def needs_mask(self, text: str) -> bool:
        return any(edge in text for edge in self._masks)

    def mask(self, value: Any) -> Any:
        """A copy of a string or a tree of them, from which no control token can form."""
        if isinstance(value, str):
            for edge, mask in self._masks.items():
                value = value.replace(edge, mask)
            return value
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, dict):
            return {
                self._mask_name(key): self._mask_name(item)
                if key in ("role", "type") and isinstance(item, str)
                else self.mask(item)
                for key, item in value.items()
            }
        return value

    def unmask(self, text: str) -> str:
        if _MASK in text:
            for edge, mask in self._masks.items():
                text = text.replace(mask, edge)
        return text

    def hides_token(self, masked: str) -> bool:
        """Whether a control token would form if the text were unmasked."""
        return _MASK in masked and any(
            self.pattern.search(self.unmask(piece)) for piece in self.split(masked)[::2]
        )

    def _mask_name(self, name: object) -> Any:
        # Templates look names up, so a name stays as it is unless it holds a whole token.
        return self.mask(name) if isinstance(name, str) and self.pattern.search(name) else name


def _find(tokenizer: TextTokenizer, template: str) -> dict[str, int]:
    """Special tokens, and the added tokens that serve as markers without being flagged so."""
    reference = tokenizer.reference
    added = getattr(reference, "added_tokens_decoder", None)
    found = {str(reference.convert_ids_to_tokens(i)): i for i in tokenizer.special_ids}
    declared = getattr(reference, "chat_control_tokens", None) or ()
    sources = template + str(getattr(reference, "response_template", None) or "")
    for token_id, token in added.items() if isinstance(added, dict) else ():
        text = token.content
        # Words, runs of spaces and bits of code are added to vocabularies too, and are text.
        is_tag = bool(re.search(r"[^\W_]", text) and re.search(r"[^\w\s]", text))
        in_use = text in sources or (text.startswith("</") and f"<{text[2:]}" in sources)
        if text in declared or _BARRED_MARKER.fullmatch(text) or (is_tag and in_use):
            found[text] = token_id
    return {text: token_id for text, token_id in found.items() if text.strip(_NEVER_MASKED)}


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts, as a trie: some models have thousands of tokens."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[:1], []).append(text[1:])
    optional = groups.pop("", None) is not None
    branches = [
        re.escape(first + rests[0]) if len(rests) == 1 else re.escape(first) + _any_of(rests)
        for first, rests in groups.items()
    ]
    if len(branches) == 1 and not optional:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' if optional else ''}"
