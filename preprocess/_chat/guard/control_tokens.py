"""Control tokens, and the masking that keeps untrusted content from spelling them.

Searching content for control tokens is not enough: a template joins, trims and edits content, and
a token can form from the pieces. So the first and last character of every control token is
replaced by a mask, a random string of digits, wherever it occurs in untrusted content. The template
then renders *masked text*, in which every control token was written by the template itself.
"""

import re
import secrets
import string
from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

from promptwire.inputs._system import common_prefix_length
from promptwire.preprocess._tokenize import TextTokenizer

# Digits pass through escaping and changes of case. The only 9 is the first one, so that digits
# beside a mask cannot be read as a part of it.
_MASK = "9" + "".join(secrets.choice("012345678") for _ in range(13))
_NEVER_MASKED = string.digits + string.whitespace
_PIPE_TAG = re.compile(r"<[|｜].+>|<.+[|｜]>")
_Value = TypeVar("_Value")


class ControlTokens:
    """The tokens that only a template may write. `extra` adds the media placeholders."""

    def __init__(self, tokenizer: TextTokenizer, template: str, extra: Mapping[str, int]) -> None:
        self.ids: dict[str, int] = {**_find_control_tokens(tokenizer, template), **extra}
        self.texts: dict[int, str] = {token_id: text for text, token_id in self.ids.items()}
        self.pattern = re.compile(f"({_trie_pattern(self.ids)})" if self.ids else "((?!))")
        cores = [text.strip(_NEVER_MASKED) for text in self.ids]
        edges = sorted({core[end] for core in cores for end in (0, -1)})
        self._masks = {edge: f"{_MASK}{i:04o}" for i, edge in enumerate(edges)}

    def find(self, text: str) -> list[str]:
        """The control tokens that the text spells, in order."""
        return self.pattern.findall(text)

    def split(self, text: str) -> list[str]:
        """Ordinary text at the even indexes, and control tokens at the odd ones."""
        return self.pattern.split(text)

    def common_prefix(self, first: str, second: str) -> str:
        """The longest common prefix of two texts that does not end inside a control token."""
        common = ""
        for i, (a, b) in enumerate(zip(self.split(first), self.split(second), strict=False)):
            if a != b:
                return common if i % 2 else common + a[: common_prefix_length(a, b)]
            common += a
        return common

    def needs_mask(self, text: str) -> bool:
        """Whether the text has a character that starts or ends a control token."""
        return any(edge in text for edge in self._masks)

    def mask(self, value: _Value) -> _Value:
        """A copy of a string, or of nested lists and dicts, in which no control token can form."""
        masked: object = value
        if isinstance(value, str):
            text: str = value
            for edge, mask in self._masks.items():
                masked = text = text.replace(edge, mask)
        elif isinstance(value, list):
            masked = [self.mask(item) for item in value]
        elif isinstance(value, dict):
            masked = {
                self._mask_name(key): self._mask_name(item)
                if key in ("role", "type") and isinstance(item, str)
                else self.mask(item)
                for key, item in value.items()
            }
        return cast(_Value, masked)

    def unmask(self, text: str) -> str:
        """The text with each mask replaced by its original character."""
        if _MASK in text:
            for edge, mask in self._masks.items():
                text = text.replace(mask, edge)
        return text

    def hides_token(self, masked: str) -> bool:
        """Whether a control token would form if the text were unmasked."""
        if _MASK not in masked:
            return False
        # A NUL in place of each of the template's own tokens keeps the texts beside it apart.
        return bool(self.pattern.search(self.unmask(self.pattern.sub("\0", masked))))

    def _mask_name(self, name: object) -> object:
        # Templates look names up, so a name stays as it is unless it holds a whole token.
        return self.mask(name) if isinstance(name, str) and self.pattern.search(name) else name


def _find_control_tokens(tokenizer: TextTokenizer, template: str) -> dict[str, int]:
    """The special tokens, and the added tokens that act like them without being flagged special."""
    reference = tokenizer.reference
    added = getattr(reference, "added_tokens_decoder", None)
    found = {str(reference.convert_ids_to_tokens(i)): i for i in tokenizer.special_ids}
    declared = getattr(reference, "chat_control_tokens", None) or ()
    sources = template + str(getattr(reference, "response_template", None) or "")
    for token_id, token in added.items() if isinstance(added, dict) else ():
        text = token.content
        # Words, runs of spaces and bits of code are added to vocabularies too, but are plain text.
        is_tag = bool(re.search(r"[^\W_]", text) and re.search(r"[^\w\s]", text))
        in_use = text in sources or (text.startswith("</") and f"<{text[2:]}" in sources)
        if text in declared or _PIPE_TAG.fullmatch(text) or (is_tag and in_use):
            found[text] = token_id
    return {text: token_id for text, token_id in found.items() if text.strip(_NEVER_MASKED)}


def _trie_pattern(texts: Iterable[str]) -> str:
    """A regex for the longest matching text. It is a trie, as there can be thousands of tokens."""
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[:1], []).append(text[1:])
    optional = groups.pop("", None) is not None
    branches = [
        re.escape(first + rests[0]) if len(rests) == 1 else re.escape(first) + _trie_pattern(rests)
        for first, rests in groups.items()
    ]
    if len(branches) == 1 and not optional:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' if optional else ''}"
