"""Finds the plugin of a data format, runs it, and checks what it gives."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from promptwire.inputs import (
    DataPrompt,
    InputError,
    Limits,
    PromptwireError,
    SamplingParams,
    UnsupportedError,
)
from promptwire.inputs._checks import CheckedPrompt, checked_prompt
from promptwire.inputs._values import check_mapping, check_name, describe, join_path, suggestion
from promptwire.preprocess._plugins.formats import MediaFormat
from promptwire.preprocess._plugins.protocol import IOProcessor

ENTRY_POINT_GROUP = "promptwire.io_processors"

_CARRIED_KEYS = ("cache_salt", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")


@dataclass(frozen=True)
class ResolvedPlugin:
    """The plugin that made a prompt."""

    name: str
    plugin: IOProcessor
    data: Any = field(repr=False)

    def sampling_params(self, params: SamplingParams) -> SamplingParams:
        """The request's parameters, with those that the data sets."""
        step = getattr(self.plugin, "sampling_params", None)
        if step is None:
            return params
        subject = f"the {self.name!r} plugin"
        with _blaming(subject):
            made = step(self.data, params)
        if not isinstance(made, SamplingParams):
            raise InputError(f"{subject} gave {describe(made)}, and not SamplingParams")
        return made

    def post_process(self, result: Any) -> Any:
        """What the plugin makes of the result, or `None` if it has no such step."""
        step = getattr(self.plugin, "post_process", None)
        try:
            return None if step is None else step(result)
        except Exception as error:
            raise PromptwireError(
                f"the {self.name!r} plugin failed on the result: {_account(error)}"
            ) from error


class PluginRegistry:
    """A registered plugin comes before a built-in one, and that before an installed one."""

    def __init__(
        self,
        plugins: Mapping[str, IOProcessor] | None,
        *,
        limits: Limits,
        placeholder: Callable[[str], str],
        has_template: Callable[[], bool] = lambda: True,
    ) -> None:
        self._limits = limits
        self._lock = threading.RLock()
        self._plugins: dict[str, IOProcessor] = {}
        self._built_in: dict[str, Callable[[], IOProcessor]] = {
            "image": partial(MediaFormat, "image", placeholder, has_template),
            "audio": partial(MediaFormat, "audio", placeholder, has_template),
            "openai-chat": _openai_chat,
        }
        for name, plugin in check_mapping(
            {} if plugins is None else plugins, "io_processors"
        ).items():
            self.register(name, plugin)

    def register(self, name: str, plugin: IOProcessor) -> None:
        name = check_name(name, "a plugin's name")
        with self._lock:
            self._plugins[name] = _checked_plugin(name, plugin)

    def resolve(self, prompt: DataPrompt, path: str) -> tuple[CheckedPrompt, ResolvedPlugin]:
        """The checked prompt that a checked data prompt stands for."""
        name = prompt["data_format"]
        plugin = self._find(name, path)
        subject = f"the {name!r} plugin" + (f" of {path}" if path else "")
        with _blaming(subject):
            made = plugin.pre_process(prompt["data"])
        try:
            checked: Any = checked_prompt(made, limits=self._limits)
        except InputError as error:
            raise InputError(f"{subject} gave no valid prompt: {error}") from error
        if "data_format" in checked:
            raise InputError(f"{subject} gave another data prompt, but must give a final one")
        if carried := {key: prompt.get(key) for key in _CARRIED_KEYS if key in prompt}:
            _carry_over(carried, checked, subject)
            checked = checked_prompt(checked, path, self._limits, copy=False)
        return cast(CheckedPrompt, checked), ResolvedPlugin(name, plugin, prompt["data"])

    def _find(self, name: str, path: str) -> IOProcessor:
        with self._lock:
            if name not in self._plugins:
                build = self._built_in.get(name)
                self._plugins[name] = build() if build else self._installed(name, path)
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
        known = sorted({*self._plugins, *self._built_in, *installed.names})
        hint = suggestion(name, known)
        listing = f"; the known ones are {', '.join(known)}" if hint.endswith("?") else ""
        raise InputError(
            f"unknown {join_path(path, 'data_format')} {name[:100]!r}{listing}; {hint}"
        )


def _openai_chat() -> IOProcessor:
    from promptwire.preprocess._plugins.openai_chat import OpenAIChatFormat

    return OpenAIChatFormat()


def _load(point: EntryPoint) -> object:
    try:
        target = point.load()
        is_ready = isinstance(target, IOProcessor) and not isinstance(target, type)
        return target if is_ready else target()
    except Exception as error:
        raise InputError(
            f"the {point.name!r} plugin ({point.value}) cannot be loaded: {_account(error)}"
        ) from error


def _checked_plugin(name: str, plugin: object) -> IOProcessor:
    if isinstance(plugin, type):
        raise InputError(f"the {name!r} plugin is a class; pass an instance: {plugin.__name__}()")
    if not callable(getattr(plugin, "pre_process", None)):
        raise InputError(f"the {name!r} plugin is {describe(plugin)}, with no pre_process method")
    return cast(IOProcessor, plugin)


def _carry_over(carried: Mapping[str, Any], made: dict[str, Any], subject: str) -> None:
    """Add the data prompt's options to the plugin's prompt. Neither may overrule the other."""
    target = made.get("encoder_prompt", made)
    for key, value in carried.items():
        if key == "cache_salt":
            clash = target.setdefault(key, value) != value
        else:
            own = target.get(key, {})
            clash = any(
                key == "multi_modal_data" or repr(own[name]) != repr(value[name])
                for name in own.keys() & value.keys()
            )
            target[key] = own | value
        if clash:
            raise InputError(f"{subject} and the data prompt both set {key}, and they disagree")


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else InputError
        raise kind(f"{subject} failed on its data: {_account(error)}") from error


def _account(error: Exception) -> str:
    return str(error) if isinstance(error, PromptwireError) else f"{type(error).__name__}: {error}"
