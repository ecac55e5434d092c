"""Where a profile's values come from, strongest first, and which source a wrong one came from."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import check_keys, check_mapping, describe, suggestion
from promptwire.profiles._files import parse_settings
from promptwire.profiles._generation import Generation

FORMAT_VERSION = 1
PREFIXES = ("PROMPTWIRE", "OPENLLM")

_SECTIONS = ("generation", "generation_config")


@dataclasses.dataclass(frozen=True)
class Layer:
    """The values of one source, with the generation fields nested."""

    place: str
    values: dict[str, Any]


def layer(place: str, values: Mapping[str, Any], fields: Collection[str], *, open_: bool) -> Layer:
    """Nest flat or nested values. Unless the profile is `open_`, unknown names are refused."""
    top: dict[str, Any] = {}
    generation: dict[str, Any] = {}

    def put(section: dict[str, Any], name: str, value: object) -> None:
        if name in section:
            raise InputError(f"{name} is given twice in {place}")
        section[name] = value

    for key, value in values.items():
        name = _name(key)
        if name in _SECTIONS:
            if isinstance(value, Generation):
                value = value.model_dump(exclude_unset=True)
            section = {} if value is None else check_mapping(value, f"{name} in {place}")
            check_keys(map(_name, section), Generation.model_fields, place, noun="generation field")
            for inner, item in section.items():
                put(generation, _name(inner), item)
        elif name == "format_version":
            if value != FORMAT_VERSION:
                raise UnsupportedError(
                    f"format_version in {place} is {describe(value)}, "
                    f"but this promptwire reads version {FORMAT_VERSION}"
                )
        elif name in Generation.model_fields:
            put(generation, name, value)
        elif name in fields:
            put(top, name, value)
        elif open_:
            put(top, key, value)
        else:
            check_keys([key], [*fields, *Generation.model_fields], place, noun="setting")
    return Layer(place, top | {"generation": generation})


def variable_layers(
    variables: Mapping[str, str],
    stem: str,
    fields: Mapping[str, FieldInfo],
    other_stems: Collection[str],
    *,
    open_: bool,
) -> Iterator[Layer]:
    """A layer for each field's variable that is set, and then for each JSON variable."""
    known = {name.upper(): (name, field) for name, field in fields.items() if name != "generation"}
    known |= {
        f"GENERATION_{name.upper()}": (name, field)
        for name, field in Generation.model_fields.items()
    }
    for prefix in PREFIXES:
        start = f"{prefix}_{stem}_"
        # GEMMA_2_TIMEOUT starts like one of Gemma's variables, but may be another profile's.
        others = tuple(f"{prefix}_{other}_" for other in other_stems if len(other) > len(stem))
        for variable, text in variables.items():
            rest = variable.removeprefix(start)
            if rest in (variable, "CONFIG"):
                continue
            if rest in known:
                name, field = known[rest]
                yield layer(variable, {name: from_text(text, field)}, fields, open_=False)
            elif not variable.startswith(others) and not _names_another_profile(rest, known):
                names = [start + name for name in (*known, "CONFIG")]
                near = suggestion(variable, names) if len(rest) < 50 else "unset it"
                raise InputError(f"{variable} is set, but names no setting; {near}")
    for prefix in PREFIXES:
        if (variable := f"{prefix}_{stem}_CONFIG") in variables:
            values = parse_settings(variables[variable], "JSON", variable)
            yield layer(variable, values, fields, open_=open_)


def from_text(text: str, field: FieldInfo) -> object:
    """A variable's or a flag's text as the field's type takes it: as is, JSON or a comma list."""
    readings: list[object] = [text]
    with contextlib.suppress(ValueError, RecursionError):
        value = None if text.lower() in ("null", "none") else json.loads(text)
        # A JSON list or object is meant as one, even where the field would take it as text too.
        readings = [value, text] if isinstance(value, list | dict) else [text, value]
    candidates = readings
    if not text.lstrip().startswith(("[", "{")):
        candidates = [*readings, [item.strip() for item in text.split(",")]]
    with contextlib.suppress(PydanticUserError):
        adapter: TypeAdapter[Any] = TypeAdapter(field.annotation or object)
        for candidate in candidates:
            with contextlib.suppress(ValidationError):
                adapter.validate_python(candidate)
                return candidate
    return readings[0]


def explain(error: ValidationError, layers: list[Layer], owner: str) -> InputError:
    """The first fault that pydantic found, with the source that holds the value."""
    fault = error.errors(include_url=False)[0]
    path = fault["loc"][: 2 if fault["loc"][:1] == ("generation",) else 1]
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    name = ".".join(map(str, path))
    if fault["type"] == "missing" and path == fault["loc"]:
        return InputError(f"{owner} needs a value for {name}")
    if path in ((), ("generation",)):
        return InputError(f"{owner}: {reason}")
    place = next((layer.place for layer in layers if _holds(layer.values, path)), owner)
    name += "".join(f"[{part}]" for part in fault["loc"][len(path) :] if isinstance(part, int))
    return InputError(f"{name} in {place} is {describe(fault['input'])}, but {reason}")


def _name(key: Any) -> Any:
    return key.replace("-", "_") if isinstance(key, str) else key


def _names_another_profile(rest: str, known: Collection[str]) -> bool:
    return not rest.startswith("GENERATION_") and rest.endswith(
        tuple(f"_{name}" for name in (*known, "CONFIG"))
    )


def _holds(values: Any, path: tuple[int | str, ...]) -> bool:
    return not path or (path[0] in values and _holds(values[path[0]], path[1:]))
