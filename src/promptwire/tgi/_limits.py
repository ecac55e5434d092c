"""What a TGI request may ask for."""

import dataclasses

from promptwire.inputs._values import check_int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestLimits:
    """Limits under the names, and with the defaults, of TGI's launcher."""

    max_concurrent_requests: int = 128
    payload_limit: int = 2_000_000
    """Bytes in a body."""
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_input_tokens: int | None = None
    """By default, as many as leave room for one new token."""
    max_total_tokens: int | None = None
    """Prompt and reply together. By default, the model's context."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name not in ("max_input_tokens", "max_total_tokens"):
                check_int(
                    value, name, 0 if name in ("max_stop_sequences", "max_top_n_tokens") else 1
                )
