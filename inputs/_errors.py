"""The errors that promptwire raises. All of them pickle.

PromptwireError
├── InputError (also a ValueError): the prompt or an option is wrong
│   └── ContextLengthError: the prompt is too long
├── UnsupportedError: the request is valid, but the engine, model or installation cannot run it
└── EngineError: the engine failed
"""


class PromptwireError(Exception):
    """The base of every error that promptwire raises."""


class InputError(PromptwireError, ValueError):
    """A prompt or an option is invalid. The message names the value and the cause.

    Most of these errors are raised before the request reaches an engine. Some faults only the
    engine can find, such as a LoRA adapter that does not fit the model, a request that a server
    refuses, or constraints that leave no token to sample. The engine has then seen the request,
    and a stream may already have delivered part of the reply.
    """


class ContextLengthError(InputError):
    """A prompt has more tokens than the model's context or `max_length` allows.

    Args:
        message: The text of the error.
        length: The number of tokens in the prompt, if known. It is kept as an attribute.
        limit: The number of tokens that fit, if known. It is kept as an attribute.
    """

    def __init__(self, message: str, length: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.length = length
        self.limit = limit


class UnsupportedError(PromptwireError):
    """The request is valid, but this engine, model or installation cannot run it."""


class EngineError(PromptwireError):
    """The engine failed to start, failed a request, timed out or is closed.

    Where the error was translated from an exception of the engine, that exception is usually the
    `__cause__`. A timeout, a closed bridge and a server's error status may have no cause, so do
    not rely on one.
    """
