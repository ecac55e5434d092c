"""The errors that promptwire raises. All of them pickle.

PromptwireError
├── InputError (also a ValueError): the prompt or an option is wrong
│   └── ContextLengthError: it is too long
├── UnsupportedError: it is right, but this engine, model or installation cannot do it
└── EngineError: the engine failed
"""


class PromptwireError(Exception):
    """The base of every error that promptwire raises."""


class InputError(PromptwireError, ValueError):
    """A prompt or an option is wrong. No engine has seen the request."""


class ContextLengthError(InputError):
    """A prompt has `length` tokens where `limit` fit."""

    def __init__(self, message: str, length: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.length = length
        self.limit = limit


class UnsupportedError(PromptwireError):
    """This engine, model or installation cannot do what was asked. Nothing was sent."""


class EngineError(PromptwireError):
    """The engine failed to start, failed a request, or is gone."""
