"""Number types for pydantic. They accept text such as "8", but refuse true and false."""

from typing import Annotated, TypeAlias

from pydantic import BeforeValidator, Field


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_bool)]
PositiveCount: TypeAlias = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_a_bool)]
Number: TypeAlias = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_bool)]
Positive: TypeAlias = Annotated[Number, Field(gt=0)]
NonNegative: TypeAlias = Annotated[Number, Field(ge=0)]
Probability: TypeAlias = Annotated[Number, Field(gt=0, le=1)]
Cutoff: TypeAlias = Annotated[Number, Field(ge=0, lt=1)]
