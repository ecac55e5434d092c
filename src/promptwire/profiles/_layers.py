"""The sources of a profile's values, such as arguments, environment variables and a file.

Each source becomes a `Layer`. A field takes its value from the first layer that has one, and an
error names that layer's source.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from promptwire._config.settings import Generation, parse_settings
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._json import parse
from promptwire.inputs._values import check_keys, check_mapping, describe, suggestion

FORMAT_VERSION = 1
PREFIXES = ("PROMPTWIRE", "OPENLLM")

_SECTIONS = ("generation", "generation_config")


class Layer(NamedTuple):
    """The values that one source gives."""

    source: str
    """How an error names the source, such as "the arguments" or a file's path."""
    values: dict[str, object]
    generation: dict[str, object]


def make_layer(
    source: str, values: Mapping[str, object], fields: Collection[str], allow_unknown: bool = False
) -> Layer:
    """Separate the generation fields, which may be flat or nested, from the profile's `fields`."""
    layer = Layer(source, {}, {})

    def put(section: dict[str, object], name: str, value: object) -> None:
        if name in section:
            raise InputError(f"{name} is given twice in {source}")
        section[name] = value

    for key, value in values.items():
        name = _field_name(key)
        if name in _SECTIONS:
            if isinstance(value, Generation):
                value = value.model_dump(exclude_unset=True)
            section = {} if value is None else check_mapping(value, f"{name} in {source}")
            check_keys(
                map(_field_name, section), Generation.model_fields, source, noun="generation field"
            )
            for inner, item in section.items():
                put(layer.generation, _field_name(inner), item)
        elif name == "format_version":
            if value != FORMAT_VERSION:
                raise UnsupportedError(
                    f"format_version in {source} is {describe(value)}, "
                    f"but this promptwire reads version {FORMAT_VERSION}"
                )
        elif name in Generation.model_fields:
            put(layer.generation, name, value)
        elif name in fields:
            put(layer.values, name, value)
        elif allow_unknown:
            put(layer.values, key, value)
        else:
            check_keys([key], [*fields, *Generation.model_fields], source, noun="setting")
    return layer


def variable_layers(
    variables: Mapping[str, str],
    stem: str,
    fields: Mapping[str, FieldInfo],
    other_stems: Collection[str],
    allow_unknown: bool,
) -> Iterator[Layer]:
    """Yield a layer for each environment variable of the profile, with `..._CONFIG` last.

    A stem is a profile's name as its variables spell it, such as FLAN_T5. `other_stems` are those
    of all known profiles.
    """
    known = {name.upper(): (name, field) for name, field in fields.items() if name != "generation"}
    known |= {
        f"GENERATION_{name.upper()}": (name, field)
        for name, field in Generation.model_fields.items()
    }
    endings = tuple(f"_{name}" for name in (*known, "CONFIG"))
    for prefix in PREFIXES:
        start = f"{prefix}_{stem}_"
        # GEMMA_2_TIMEOUT starts like one of Gemma's variables, but may be another profile's.
        others = tuple(f"{prefix}_{other}_" for other in other_stems if len(other) > len(stem))
        for variable, text in variables.items():
            rest = variable.removeprefix(start)
            if rest in (variable, "CONFIG"):
                continue
            # The other profile's class need not be imported, so the ending is checked too.
            is_anothers = rest.endswith(endings) and not rest.startswith("GENERATION_")
            if rest in known:
                name, field = known[rest]
                yield make_layer(variable, {name: value_from_text(text, field)}, fields)
            elif not (is_anothers or variable.startswith(others)):
                names = [start + name for name in (*known, "CONFIG")]
                near = suggestion(variable, names) if len(rest) < 50 else "unset it"
                raise InputError(f"{variable} is set, but names no setting; {near}")
    for prefix in PREFIXES:
        if (variable := f"{prefix}_{stem}_CONFIG") in variables:
            values = parse_settings(variables[variable], "JSON", variable)
            yield make_layer(variable, values, fields, allow_unknown)


def value_from_text(text: str, field: FieldInfo) -> object:
    """Read a variable or a flag as text, JSON or a comma-separated list: the first that fits."""
    readings: list[object] = [text]
    with contextlib.suppress(InputError):
        value = (
            None if text.lower() in ("null", "none") else parse(text, "the value", allow_nan=True)
        )
        # A JSON list or object is meant as one, even where the field would take it as text too.
        readings = [value, text] if isinstance(value, list | dict) else [text, value]
    if not text.lstrip().startswith(("[", "{")):
        readings.append([item.strip() for item in text.split(",")])
    with contextlib.suppress(PydanticUserError):
        adapter: TypeAdapter[object] = TypeAdapter(field.annotation or object)
        for reading in readings:
            with contextlib.suppress(ValidationError):
                adapter.validate_python(reading)
                return reading
    return readings[0]


def to_input_error(error: ValidationError, layers: list[Layer], owner: str) -> InputError:
    """Reword pydantic's first error so that it names the source of the wrong value."""
    fault = error.errors(include_url=False)[0]
    path = fault["loc"][: 2 if fault["loc"][:1] == ("generation",) else 1]
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    name = ".".join(map(str, path))
    if fault["type"] == "missing" and path == fault["loc"]:
        return InputError(f"{owner} needs a value for {name}")
    if path in ((), ("generation",)):
        return InputError(f"{owner}: {reason}")
    nested = path[0] == "generation"
    holders = (item for item in layers if path[-1] in (item.generation if nested else item.values))
    source = next((layer.source for layer in holders), owner)
    name += "".join(f"[{part}]" for part in fault["loc"][len(path) :] if isinstance(part, int))
    return InputError(f"{name} in {source} is {describe(fault['input'])}, but {reason}")


def _field_name(key: str) -> str:
    return key.replace("-", "_") if isinstance(key, str) else key
