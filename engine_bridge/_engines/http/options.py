"""Checks of the URLs and `engine_options`. No error here quotes what may be a secret."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import httpx

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.inputs import InputError, UnsupportedError
from promptwire.inputs._values import (
    check_float,
    check_int,
    check_keys,
    check_mapping,
    check_name,
    copy_tree,
)

API_KEY_VARIABLE = "PROMPTWIRE_API_KEY"

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HEADER_VALUE = re.compile(r"[ -~]+")
_RESERVED_HEADERS = ("accept-encoding", "content-length", "content-type", "transfer-encoding")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The server engine's options. Each field is a key of `engine_options`; times are seconds."""

    api_key: str | None = dataclasses.field(default=None, repr=False)
    admin_key: str | None = dataclasses.field(default=None, repr=False)
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    served_model_name: str | None = None
    timeout: float = 300.0
    connect_timeout: float = 10.0
    max_concurrency: int | None = None
    max_retries: int = 3
    retry_delay: float = 0.5
    mm_processor_kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_setup(cls, setup: EngineSetup) -> Self:
        _refuse_local_settings(setup)
        check_keys(setup.options, _CHECKS, "engine_options", noun="option")
        given = {
            name: _CHECKS[name](value, f"engine_options[{name!r}]")
            for name, value in setup.options.items()
            if value is not None
        }
        if "api_key" not in given and (key := os.environ.get(API_KEY_VARIABLE)):
            given["api_key"] = _secret(key, API_KEY_VARIABLE)
        return cls(**given)


def checked_urls(urls: Sequence[str]) -> list[str]:
    """Check the URLs, and return each server's root, without a trailing slash or `/v1`."""
    if not urls:
        raise InputError("engine must not be an empty list")
    roots: list[str] = []
    for index, url in enumerate(urls):
        path = "the engine's URL" if len(urls) == 1 else f"engine[{index}]"
        root = _root(url, path)
        if root in roots:
            raise InputError(f"{path} is the same server as engine[{roots.index(root)}]")
        roots.append(root)
    return roots


def _root(url: str, path: str) -> str:
    try:
        parts = httpx.URL(url.strip())
    except (httpx.InvalidURL, ValueError):
        parts = None
    if parts is None or parts.scheme not in ("http", "https") or not parts.raw_host:
        raise InputError(f"{path} must look like http://HOST:PORT or https://HOST:PORT")
    if parts.port is not None and not 0 < parts.port < 2**16:
        raise InputError(f"{path} must have a port from 1 to 65535")
    if parts.userinfo or parts.query or parts.fragment:
        raise InputError(
            f"{path} must have no user, password, query or fragment, since URLs are logged; "
            "pass credentials as api_key or headers in engine_options"
        )
    return str(parts).rstrip("/?#").removesuffix("/v1")


def _refuse_local_settings(setup: EngineSetup) -> None:
    if setup.loaded_model is not None:
        raise UnsupportedError(
            "a server runs its own weights, not a model loaded here; pass the model's name"
        )
    for name, given in (("dtype", setup.dtype != "auto"), ("device", setup.device is not None)):
        if given:
            raise UnsupportedError(f"a server's {name} is set where it starts; leave {name} out")


def _secret(value: object, path: str) -> str:
    # A key that was read from a file often ends in a line break.
    if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value.strip()):
        raise InputError(f"{path} must be one line of printable ASCII")
    return value.strip()


def _headers(value: object, path: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InputError(f"{path} must be a dict of header names and values")
    if not all(isinstance(name, str) and _HEADER_NAME.fullmatch(name) for name in value):
        raise InputError(f"each name in {path} must be letters, digits and dashes")
    for name in value:
        if name.lower() in _RESERVED_HEADERS:
            raise InputError(f"{path} must not have {name}, which is set by promptwire")
    return {name: _secret(text, f"{path}[{name!r}]") for name, text in value.items()}


_CHECKS: Mapping[str, Callable[[object, str], Any]] = {
    "api_key": _secret,
    "admin_key": _secret,
    "headers": _headers,
    "served_model_name": check_name,
    "timeout": partial(check_float, low=0, above=True),
    "connect_timeout": partial(check_float, low=0, above=True),
    "max_concurrency": partial(check_int, low=1),
    "max_retries": check_int,
    "retry_delay": partial(check_float, low=0),
    "mm_processor_kwargs": lambda value, path: copy_tree(check_mapping(value, path), path),
}
