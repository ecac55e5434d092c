"""Hypothesis's entry point, which teaches `st.from_type` our prompt types."""


def register() -> None:
    """Register a strategy for each prompt type."""
