"""The base class of every profile."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from packaging.requirements import Requirement
from pydantic import Field, JsonValue, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from promptwire._option_groups import Callback
from promptwire.inputs import InputError, SamplingParams, UnsupportedError
from promptwire.inputs._values import check_mapping
from promptwire.profiles import _resources
from promptwire.profiles._files import parse_settings, read_settings
from promptwire.profiles._flags import add_flags
from promptwire.profiles._generation import Generation, to_generation_config, to_sampling_params
from promptwire.profiles._layers import FORMAT_VERSION, Layer, explain, layer, variable_layers
from promptwire.profiles._numbers import Positive

if TYPE_CHECKING:
    from transformers import GenerationConfig

    from promptwire.engine_bridge import AsyncBridge, Bridge

_READING = "promptwire reading"
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclasses.dataclass
class _Reading:
    """The sources of one instance, on their way to `settings_customise_sources`."""

    layers: list[Layer]
    file: Layer | None = None
    uses_variables: bool = True


class ModelProfile(BaseSettings):
    """A model family's settings. Subclass it, with defaults for `default_id` and `model_ids`.

    A value comes from an argument, its own variable, the JSON variable, a file or the class, in
    that order. Generation fields may be given flat, or nested under `generation`.
    """

    model_config = SettingsConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    profile_name: ClassVar[str]
    """Made from the class's name, unless the class sets it."""
    name_type: ClassVar[Literal["dasherize", "lowercase"]] = "dasherize"

    default_id: str = Field(min_length=1)
    model_ids: Sequence[str]
    model_id: str = Field(default="", description="The model to open; by default, default_id.")
    url: str | None = Field(default=None, description="The family's home page.")
    requires_gpu: bool = Field(default=False, description="Refuse to start without a GPU.")
    trust_remote_code: bool = Field(default=False, description="Run the repository's code.")
    requirements: Sequence[str] = Field(default=(), description="Packages that it needs.")
    timeout: Positive | None = Field(default=None, description="Seconds that a request may take.")
    workers_per_resource: Positive = Field(default=1, description="Engines on each GPU.")
    extras: dict[str, JsonValue] = Field(default={}, description="Kept for your own use.")
    generation: Generation = Generation()

    def __init__(self, /, **values: Any) -> None:
        kind = type(self)
        # Keywords such as _env_file are pydantic-settings' own.
        options = {name: values.pop(name) for name in list(values) if name.startswith("_")}
        reading = values.pop(_READING, None)
        if not isinstance(reading, _Reading):
            reading = _Reading([kind._layer("the arguments", values)])
        options[_READING] = reading
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise explain(error, reading.layers, kind.__name__) from None
        vars(self)["model_id"] = self.model_id or self.default_id

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], /, **values: Any) -> Self:
        """Build it with a YAML, JSON or TOML file, which arguments and variables override."""
        file = cls._layer(os.fspath(path), read_settings(path))
        return cls._read(_Reading([cls._layer("the arguments", values)], file))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`, nested or flat. It reads no variables."""
        given = cls._layer("the dict", check_mapping(values, "a profile's settings"))
        return cls._read(_Reading([given], uses_variables=False))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`. It reads no variables."""
        given = cls._layer("the JSON", parse_settings(text, "JSON", "the text"))
        return cls._read(_Reading([given], uses_variables=False))

    def to_dict(self, *, flat: bool = False) -> dict[str, Any]:
        """Every setting as JSON values, with the generation fields that are set."""
        values = self.model_dump(mode="json")
        # A None is kept where it switches off a default of the class.
        inherited = self._class_layer().values["generation"]
        generation = {
            name: value
            for name, value in values.pop("generation").items()
            if value is not None or inherited.get(name) is not None
        }
        return values | (generation if flat else {"generation": generation})

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **self.to_dict()}, indent=2)

    def to_generation_config(self) -> "GenerationConfig":
        """The generation defaults, for transformers' `model.generate`."""
        return to_generation_config(self.generation)

    def sampling_params(self) -> SamplingParams:
        """The generation defaults, for a bridge. What only transformers has is in `extra_args`."""
        return to_sampling_params(self.generation)

    def bridge(self, **options: Any) -> "Bridge":
        """A bridge to `model_id` with this profile's defaults. `options` are the bridge's own."""
        from promptwire.engine_bridge import Bridge

        return Bridge(self.model_id, **self.bridge_options(**options))

    def async_bridge(self, **options: Any) -> "AsyncBridge":
        from promptwire.engine_bridge import AsyncBridge

        return AsyncBridge(self.model_id, **self.bridge_options(**options))

    def bridge_options(self, **options: Any) -> dict[str, Any]:
        """A bridge's keywords, with `options` over them. Fails if this machine lacks something."""
        owner = f"the profile {self.profile_name}"
        engine = options.get("engine", "auto")
        _resources.check_requirements(self.requirements, owner)
        if self.requires_gpu and engine in ("auto", "transformers", "vllm"):
            _resources.check_gpu(options.get("device"), owner)
        if self.workers_per_resource != 1:
            if engine not in ("auto", "vllm"):
                raise UnsupportedError(f"{owner} sets workers_per_resource, which needs vLLM")
            share = _resources.vllm_share(self.workers_per_resource)
            options["engine"] = "vllm"
            options["engine_options"] = {**share, **(options.get("engine_options") or {})}
        ours = {
            "sampling_params": self.sampling_params(),
            "trust_remote_code": self.trust_remote_code or None,
            "timeout": self.timeout,
        }
        return {name: value for name, value in ours.items() if value is not None} | options

    @classmethod
    def click_options(cls, command: Callback) -> Callback:
        """Decorate a click command with a flag for each field. It gets `profile`, an instance."""
        defaults = {
            name: field.default
            for name, field in cls.model_fields.items()
            if not field.is_required() and field.default_factory is None
        }
        defaults |= cls._class_layer().values["generation"] | {"model_id": None}
        return add_flags(
            command,
            cls.model_fields,
            defaults,
            lambda values: cls._read(_Reading([cls._layer("the flags", values)])),
        )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        reading: _Reading = init_settings()[_READING]
        if reading.uses_variables:
            variables = {
                name.upper(): text
                for source in (dotenv_settings, env_settings)
                if isinstance(source, EnvSettingsSource)
                for name, text in source.env_vars.items()
                if text
            }
            stems = [kind._stem() for kind in _subclasses(ModelProfile)]
            reading.layers += variable_layers(
                variables, cls._stem(), cls.model_fields, stems, open_=cls._is_open()
            )
        reading.layers += filter(None, (reading.file, cls._class_layer()))
        sources = [InitSettingsSource(settings_cls, layer.values) for layer in reading.layers]
        return (*sources, file_secret_settings)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "profile_name" not in vars(cls):
            name = re.sub(r"(?<=.)(Profile|Config)$", "", cls.__name__).strip("_")
            dashed = cls.name_type == "dasherize"
            cls.profile_name = _WORD_START.sub("-" * dashed, name).replace("_", "-").lower()
        fields = cls.model_fields
        for name in ("default_id", "model_ids"):
            if fields[name].is_required():
                raise InputError(f"the profile {cls.__name__} must give {name} a default")
        default_id, model_ids = (
            fields[name].get_default(call_default_factory=True)
            for name in ("default_id", "model_ids")
        )
        if default_id not in model_ids:
            raise InputError(f"{cls.__name__}.default_id must be one of its model_ids")
        for name in fields.keys() & Generation.model_fields.keys():
            raise InputError(
                f"{cls.__name__}.{name} is a generation field; "
                f"write `generation: Generation = Generation({name}=...)`"
            )
        for name in fields.keys() & {"config", "format_version", "generation_config"}:
            raise InputError(f"{cls.__name__} cannot have a field named {name}, which is reserved")

    @field_validator("model_ids", "requirements")
    @classmethod
    def _as_tuple(cls, values: Sequence[str]) -> Sequence[str]:
        return tuple(values)

    @field_validator("requirements")
    @classmethod
    def _as_pip_takes_them(cls, requirements: Sequence[str]) -> Sequence[str]:
        for text in requirements:
            try:
                if (marker := Requirement(text).marker) is not None:
                    marker.evaluate()
            except (ValueError, KeyError, SyntaxError, RecursionError):
                raise ValueError(f"{text[:100]!r} is not a requirement like 'peft>=0.19'") from None
        return requirements

    @field_validator("workers_per_resource")
    @classmethod
    def _as_whole_shares(cls, workers: float) -> float:
        return _resources.check_workers(workers)

    @classmethod
    def _read(cls, reading: _Reading) -> Self:
        return cls(**{_READING: reading})

    @classmethod
    def _layer(cls, place: str, values: Mapping[str, Any]) -> Layer:
        return layer(place, values, cls.model_fields, open_=cls._is_open())

    @classmethod
    def _class_layer(cls) -> Layer:
        # As a layer, the class's generation defaults are overridden one by one, not as a whole.
        generation = cls.model_fields["generation"].get_default(call_default_factory=True)
        return cls._layer(cls.__name__, {"generation": generation})

    @classmethod
    def _is_open(cls) -> bool:
        return cls.model_config.get("extra") == "allow"

    @classmethod
    def _stem(cls) -> str:
        return re.sub(r"\W", "_", getattr(cls, "profile_name", "model")).upper()


def _subclasses(kind: type[ModelProfile]) -> Iterator[type[ModelProfile]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
