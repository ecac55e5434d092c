"""The Gemma family's short names, and the hub repository that each stands for."""

_NAMED_AS_ON_THE_HUB = (
    "gemma-2b",
    "gemma-2b-it",
    "gemma-7b",
    "gemma-7b-it",
    "gemma-1.1-2b-it",
    "gemma-1.1-7b-it",
    "codegemma-2b",
    "codegemma-7b",
    "codegemma-7b-it",
    *(f"gemma-2-{size}{kind}" for size in ("2b", "9b", "27b") for kind in ("", "-it")),
    "gemma-3-270m",
    *(f"gemma-3-{size}-it" for size in ("270m", "1b", "4b", "12b", "27b")),
)

GEMMA_MODELS: dict[str, str] = {
    **{name: f"google/{name}" for name in _NAMED_AS_ON_THE_HUB},
    **{f"gemma-3-{size}": f"google/gemma-3-{size}-pt" for size in ("1b", "4b", "12b", "27b")},
}
