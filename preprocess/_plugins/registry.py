"""Finds the plugin of a data format, runs it, and checks the prompt that it returns."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import TypeAlias, cast

from promptwire.inputs import InputError, Limits, PromptwireError, SamplingParams, UnsupportedError
from promptwire.inputs._checks import (
    CheckedChat,
    CheckedData,
    CheckedEmbeds,
    CheckedPair,
    CheckedText,
    CheckedTokens,
    checked_prompt,
)
from promptwire.inputs._values import check_mapping, check_name, describe, join_path, suggestion
from promptwire.preprocess._plugins.formats import MediaFormat, MediaModel
from promptwire.preprocess._plugins.protocol import IOProcessor

ENTRY_POINT_GROUP = "promptwire.io_processors"
FinalPrompt: TypeAlias = CheckedText | CheckedTokens | CheckedEmbeds | CheckedPair | CheckedChat
"""A checked prompt of any kind except a data prompt."""

_CARRIED_KEYS = ("cache_salt", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")


@dataclass(frozen=True)
class ResolvedPlugin:
    """The plugin that made a prompt, with the data that it was given."""

    name: str
    plugin: IOProcessor
    data: object = field(repr=False)

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """The request's parameters, after the plugin's optional `sampling_params` step."""
        step = getattr(self.plugin, "sampling_params", None)
        if step is None:
            return params
        subject = f"the {self.name!r} plugin"
        with _naming_plugin_errors(subject):
            made = step(self.data, params)
        if not isinstance(made, SamplingParams):
            raise InputError(f"{subject} gave {describe(made)}, and not SamplingParams")
        return made

    def post_process(self, result: object) -> object:
        """Run the plugin's `post_process` step, or return `None` if it has none."""
        step = getattr(self.plugin, "post_process", None)
        try:
            return None if step is None else step(result)
        except Exception as error:
            raise PromptwireError(
                f"the {self.name!r} plugin failed on the result: {_error_text(error)}"
            ) from error


class PluginRegistry:
    """A preprocessor's plugins. A name is looked up as registered, built-in, then installed."""

    def __init__(
        self, plugins: Mapping[str, IOProcessor] | None, limits: Limits, model: MediaModel
    ) -> None:
        # It imports the chat code, which `import promptwire` must not load.
        from promptwire.preprocess._plugins.openai_chat import OpenAIChatFormat

        self._limits = limits
        self._lock = threading.RLock()
        self._plugins: dict[str, IOProcessor] = {
            "image": MediaFormat("image", model),
            "audio": MediaFormat("audio", model),
            "openai-chat": OpenAIChatFormat(),
        }
        if plugins is not None:
            for name, plugin in check_mapping(plugins, "io_processors").items():
                self.register(name, plugin)

    def register(self, name: object, plugin: object) -> None:
        name = check_name(name, "a plugin's name")
        with self._lock:
            self._plugins[name] = _checked_plugin(name, plugin)

    def resolve(self, prompt: CheckedData, path: str) -> tuple[FinalPrompt, ResolvedPlugin]:
        """Run a data prompt's plugin. Return the checked prompt that it made, and the plugin."""
        name = prompt["data_format"]
        plugin = self._find(name, path)
        subject = f"the {name!r} plugin" + (f" of {path}" if path else "")
        with _naming_plugin_errors(subject):
            made = plugin.pre_process(prompt["data"])
        try:
            checked = checked_prompt(made, limits=self._limits)
        except InputError as error:
            raise InputError(f"{subject} gave no valid prompt: {error}") from error
        if "data_format" not in checked and not prompt.keys().isdisjoint(_CARRIED_KEYS):
            merged = _carry_over(prompt, checked, subject)
            checked = checked_prompt(merged, path, self._limits, copy=False)
        if "data_format" in checked:
            raise InputError(f"{subject} gave another data prompt, but must give a final one")
        return checked, ResolvedPlugin(name, plugin, prompt["data"])

    def _find(self, name: str, path: str) -> IOProcessor:
        with self._lock:
            if name not in self._plugins:
                self._plugins[name] = self._installed(name, path)
            return self._plugins[name]

    def _installed(self, name: str, path: str) -> IOProcessor:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        found = {point.value: point for point in installed if point.name == name}
        if len(found) > 1:
            raise InputError(
                f"several packages have a {name!r} plugin ({', '.join(sorted(found))}); "
                "choose one with register_io_processor"
            )
        if found:
            return _checked_plugin(name, _load(*found.values()))
        known = sorted({*self._plugins, *installed.names})
        hint = suggestion(name, known)
        listing = f"; the known ones are {', '.join(known)}" if hint.endswith("?") else ""
        raise InputError(
            f"unknown {join_path(path, 'data_format')} {name[:100]!r}{listing}; {hint}"
        )


def _load(point: EntryPoint) -> object:
    try:
        target = point.load()
        is_ready = isinstance(target, IOProcessor) and not isinstance(target, type)
        return target if is_ready else target()
    except Exception as error:
        raise InputError(
            f"the {point.name!r} plugin ({point.value}) cannot be loaded: {_error_text(error)}"
        ) from error


def _checked_plugin(name: str, plugin: object) -> IOProcessor:
    if isinstance(plugin, type):
        raise InputError(f"the {name!r} plugin is a class; pass an instance: {plugin.__name__}()")
    if not callable(getattr(plugin, "pre_process", None)):
        raise InputError(f"the {name!r} plugin is {describe(plugin)}, with no pre_process method")
    return cast(IOProcessor, plugin)


def _carry_over(prompt: CheckedData, made: FinalPrompt, subject: str) -> dict[str, object]:
    """Add the data prompt's options to the plugin's prompt. Neither may override the other."""
    if "encoder_prompt" in made:
        return {**made, "encoder_prompt": _carry_over(prompt, made["encoder_prompt"], subject)}
    merged: dict[str, object] = dict(made)
    for key in filter(prompt.__contains__, _CARRIED_KEYS):
        given, own = prompt.get(key), made.get(key)
        if isinstance(given, dict) and isinstance(own, dict):
            merged[key] = own | given
            clash = any(
                key == "multi_modal_data" or repr(own[name]) != repr(given[name])
                for name in own.keys() & given.keys()
            )
        else:
            merged[key], clash = given, own not in (None, given)
        if clash:
            raise InputError(f"{subject} and the data prompt both set {key}, and they disagree")
    return merged


@contextmanager
def _naming_plugin_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else InputError
        raise kind(f"{subject} failed on its data: {_error_text(error)}") from error


def _error_text(error: Exception) -> str:
    return str(error) if isinstance(error, PromptwireError) else f"{type(error).__name__}: {error}"
