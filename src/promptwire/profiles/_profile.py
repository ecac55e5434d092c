"""The base class of every profile."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Unpack

import click
from packaging.requirements import Requirement
from pydantic import Field, JsonValue, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from promptwire._config import Callback, add_group
from promptwire._config.settings import (
    Generation,
    Positive,
    parse_settings,
    read_settings,
    to_generation_config,
    to_sampling_params,
)
from promptwire.inputs import InputError, PromptwireError, SamplingParams, UnsupportedError
from promptwire.inputs._values import check_mapping
from promptwire.profiles import _flags, _layers, _resources

if TYPE_CHECKING:
    from transformers import GenerationConfig

    from promptwire.engine_bridge import AsyncBridge, Bridge, BridgeOptions

# The keyword that carries `_Sources` through pydantic. The space keeps it apart from any field.
_SOURCES = "promptwire sources"
# These describe the model family, so there is no reason to change them for one run.
_WITHOUT_A_FLAG = ("default_id", "model_ids", "url", "generation")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclasses.dataclass
class _Sources:
    """The layers of a profile that is being built. `settings_customise_sources` completes them."""

    layers: list[_layers.Layer]
    file: _layers.Layer | None = None
    uses_variables: bool = True


class ModelProfile(BaseSettings):
    """The settings of a model family. Subclass it, with defaults for `default_id` and `model_ids`.

    Each field takes its value from the first of these that has one: an argument, the field's
    environment variable, the JSON in `PROMPTWIRE_<NAME>_CONFIG`, a settings file, the class.

    Args:
        **values: Settings. Generation fields may be flat, or nested under `generation`.

    Raises:
        InputError: A setting is unknown or invalid. The message names where it came from.
        UnsupportedError: A generation field asks for a feature that transformers 5 dropped.
    """

    model_config = SettingsConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    profile_name: ClassVar[str]
    """The name in environment variables. It is derived from the class's name unless you set it."""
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
        sources = values.pop(_SOURCES, None)
        if not isinstance(sources, _Sources):
            sources = _Sources([kind._layer("the arguments", values)])
        options[_SOURCES] = sources
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise _layers.to_input_error(error, sources.layers, kind.__name__) from None
        vars(self)["model_id"] = self.model_id or self.default_id

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], /, **values: object) -> Self:
        """Build a profile from a settings file.

        Args:
            path: A YAML, JSON or TOML file. Environment variables override its values.
            **values: Settings that override both the file and the variables.

        Raises:
            InputError: The file is malformed or too large, or a setting is unknown or invalid.
            UnsupportedError: The file has a later `format_version`.
            OSError: The file cannot be read.
        """
        file = cls._layer(os.fspath(path), read_settings(path))
        return cls(**{_SOURCES: _Sources([cls._layer("the arguments", values)], file)})

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> Self:
        """Build a profile from the result of `to_dict`, ignoring environment variables.

        Args:
            values: The settings, with the generation fields flat or nested.

        Raises:
            InputError: A setting is unknown or invalid.
        """
        given = cls._layer("the dict", check_mapping(values, "a profile's settings"))
        return cls(**{_SOURCES: _Sources([given], uses_variables=False)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Build a profile from the result of `to_json`, ignoring environment variables.

        Args:
            text: A JSON object of settings.

        Raises:
            InputError: The JSON is malformed, or a setting is unknown or invalid.
            UnsupportedError: The JSON has a later `format_version`.
        """
        given = cls._layer("the JSON", parse_settings(text, "JSON", "the text"))
        return cls(**{_SOURCES: _Sources([given], uses_variables=False)})

    def to_dict(self, *, flat: bool = False) -> dict[str, Any]:
        """Return the settings as JSON values, without the generation fields that are not set.

        Args:
            flat: Put the generation fields at the top level, instead of under `generation`.
        """
        values = self.model_dump(mode="json")
        # A None is kept where it switches off a default of the class.
        inherited = self._class_layer().generation
        generation = {
            name: value
            for name, value in values.pop("generation").items()
            if value is not None or inherited.get(name) is not None
        }
        return values | (generation if flat else {"generation": generation})

    def to_json(self) -> str:
        """Return the settings as JSON with a `format_version`. It is a valid settings file."""
        return json.dumps({"format_version": _layers.FORMAT_VERSION, **self.to_dict()}, indent=2)

    def to_generation_config(self) -> "GenerationConfig":
        """Return the generation defaults for transformers' `model.generate`.

        Raises:
            InputError: transformers refuses this combination of fields.
        """
        return to_generation_config(self.generation)

    def sampling_params(self) -> SamplingParams:
        """Return the generation defaults for a bridge.

        Fields that only transformers has go in `extra_args`.

        Raises:
            UnsupportedError: A field is set that no bridge can apply, such as `output_scores`.
        """
        return to_sampling_params(self.generation)

    def bridge(self, **options: "Unpack[BridgeOptions]") -> "Bridge":
        """Create a `Bridge` to `model_id` with this profile's defaults.

        Args:
            **options: Options of `Bridge`, which override the profile's.

        Raises:
            UnsupportedError: As for `bridge_options`.
        """
        from promptwire.engine_bridge import Bridge

        return Bridge(self.model_id, **self.bridge_options(**options))

    def async_bridge(self, **options: "Unpack[BridgeOptions]") -> "AsyncBridge":
        """Create an `AsyncBridge`, with the same arguments and errors as `bridge`."""
        from promptwire.engine_bridge import AsyncBridge

        return AsyncBridge(self.model_id, **self.bridge_options(**options))

    def bridge_options(self, **options: "Unpack[BridgeOptions]") -> "BridgeOptions":
        """Return the keyword arguments with which `bridge` creates its bridge.

        Args:
            **options: Options of `Bridge`, which override the profile's.

        Raises:
            UnsupportedError: A required package or GPU is missing, `workers_per_resource` is set
                for an engine other than vLLM, or no bridge can apply a generation field.
        """
        owner = f"the profile {self.profile_name}"
        engine = options.get("engine", "auto")
        _resources.check_requirements(self.requirements, owner)
        if self.requires_gpu and engine in ("auto", "transformers", "vllm"):
            _resources.check_gpu(options.get("device"), owner)
        if self.workers_per_resource != 1:
            if engine not in ("auto", "vllm"):
                raise UnsupportedError(f"{owner} sets workers_per_resource, which needs vLLM")
            gpu_options = _resources.vllm_gpu_options(self.workers_per_resource)
            options["engine"] = "vllm"
            options["engine_options"] = {**gpu_options, **(options.get("engine_options") or {})}
        options.setdefault("sampling_params", self.sampling_params())
        if self.trust_remote_code:
            options.setdefault("trust_remote_code", True)
        if self.timeout is not None:
            options.setdefault("timeout", self.timeout)
        return options

    @classmethod
    def click_options(cls, command: Callback) -> Callback:
        """Decorate a click command with a flag for each field.

        Args:
            command: The command's function. It is passed an instance of this class as `profile`.
                An invalid value is reported as a `click.UsageError`.
        """
        fields = {name: f for name, f in cls.model_fields.items() if name not in _WITHOUT_A_FLAG}
        defaults = {
            name: field.default
            for name, field in fields.items()
            if not field.is_required() and field.default_factory is None
        }
        defaults |= cls._class_layer().generation | {"model_id": None}
        fields |= Generation.model_fields

        def from_flags(**flags: object) -> ModelProfile:
            try:
                given = cls._layer("the flags", _flags.given_values(flags, fields))
                return cls(**{_SOURCES: _Sources([given])})
            except PromptwireError as error:
                raise click.UsageError(str(error)) from error

        options = [_flags.option_for(name, f, defaults.get(name)) for name, f in fields.items()]
        return add_group(command, "profile", options, from_flags)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Tell pydantic-settings where the values come from, in order of precedence."""
        sources: _Sources = init_settings()[_SOURCES]
        if sources.uses_variables:
            variables = {
                name.upper(): text
                for source in (dotenv_settings, env_settings)
                if isinstance(source, EnvSettingsSource)
                for name, text in source.env_vars.items()
                if text
            }
            stems = [kind._stem() for kind in _subclasses(ModelProfile)]
            sources.layers += _layers.variable_layers(
                variables, cls._stem(), cls.model_fields, stems, cls._allows_unknown()
            )
        sources.layers += filter(None, (sources.file, cls._class_layer()))
        trees = (layer.values | {"generation": layer.generation} for layer in sources.layers)
        return (*(InitSettingsSource(settings_cls, tree) for tree in trees), file_secret_settings)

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
        model_ids = fields["model_ids"].get_default(call_default_factory=True)
        if fields["default_id"].get_default(call_default_factory=True) not in model_ids:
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
    def _check_requirement_syntax(cls, requirements: Sequence[str]) -> Sequence[str]:
        for text in requirements:
            try:
                if (marker := Requirement(text).marker) is not None:
                    marker.evaluate()
            except (ValueError, KeyError, SyntaxError, RecursionError):
                raise ValueError(f"{text[:100]!r} is not a requirement like 'peft>=0.19'") from None
        return requirements

    _round_workers = field_validator("workers_per_resource")(_resources.check_workers)

    @classmethod
    def _layer(cls, source: str, values: Mapping[str, object]) -> _layers.Layer:
        return _layers.make_layer(source, values, cls.model_fields, cls._allows_unknown())

    @classmethod
    def _class_layer(cls) -> _layers.Layer:
        # As a layer, the class's generation defaults are overridden one by one, not as a whole.
        generation = cls.model_fields["generation"].get_default(call_default_factory=True)
        return cls._layer(cls.__name__, {"generation": generation})

    @classmethod
    def _allows_unknown(cls) -> bool:
        return cls.model_config.get("extra") == "allow"

    @classmethod
    def _stem(cls) -> str:
        """The profile's name as its environment variables spell it."""
        return re.sub(r"\W", "_", getattr(cls, "profile_name", "model")).upper()


def _subclasses(kind: type[ModelProfile]) -> Iterator[type[ModelProfile]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
