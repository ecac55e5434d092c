"""Strategies for text, including the cases where tokenizers disagree or lose characters."""

from collections.abc import Sequence

from hypothesis import strategies as st

_AWKWARD = (
    *("a", " the", "Hello", " ", "  ", "\n", "\n\n", "\t", "\r\n", "'s", "'S", "1", "2024", "."),
    "\x00",
    "\xa0",  # a no-break space
    "e\u0301",  # changes under NFC
    "\ufb01",  # changes under NFKC
    "\u0130",  # grows when it is lower-cased
    "\u200b",
    "\ufeff",
    "\ufffd",
    "\u2581",  # SentencePiece's own mark for a space
    "\u0120",  # GPT-2's mark for a space
    "中文",
    "שלום",
    "🙂",
    "👩\u200d👩\u200d👧",
    "{{ 1 }}",
    "<",
    "|>",
)


def texts(markers: Sequence[str], max_size: int) -> st.SearchStrategy[str]:
    """Draw non-empty text that may contain `markers`. It shrinks to "a"."""
    pieces = st.sampled_from([*_AWKWARD, *markers]) | st.text(
        st.characters(codec="utf-8"), min_size=1
    )
    return st.lists(pieces, min_size=1, max_size=12).map(lambda parts: "".join(parts)[:max_size])


def salts() -> st.SearchStrategy[str | None]:
    # vLLM's server refuses the last two forms.
    awkward = st.sampled_from(["a", "b", " ", "é", "user@host/path\\", "x" * 200])
    return st.none() | awkward | st.text(st.characters(codec="utf-8"), min_size=1, max_size=8)
