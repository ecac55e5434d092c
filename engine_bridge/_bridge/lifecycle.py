"""Starts a bridge's preprocessor and engine once, and closes them once."""

import asyncio
import threading
from typing import Any, cast

from promptwire.engine_bridge._bridge.options import BridgeOptions, Model, PreprocessorOptions
from promptwire.engine_bridge._engines import check_engine, open_engine
from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._protocol import Engine
from promptwire.engine_bridge._request import CLOSED, Runtime
from promptwire.inputs import DEFAULT_LIMITS, EngineError, InputError, Limits, SamplingParams
from promptwire.inputs._values import check_dtype, check_float, check_keys, check_mapping, describe
from promptwire.preprocess import InputPreprocessor, pipeline_of
from promptwire.preprocess._prepare import Pipeline


class Launcher:
    """Checks a bridge's options at once, and loads nothing until it is asked to."""

    def __init__(self, model: Model, options: BridgeOptions) -> None:
        check_keys(options, BridgeOptions.__annotations__, noun="option")
        self._model = model
        self._choice = check_engine(options.get("engine", "auto"))
        self._dtype = check_dtype(options.get("dtype") or "auto")
        device = options.get("device")
        self._device = None if device is None else str(device)
        self._engine_options = dict(
            check_mapping(options.get("engine_options") or {}, "engine_options")
        )
        timeout = options.get("timeout")
        self._timeout = None if timeout is None else check_float(timeout, "timeout", 0, above=True)
        self._preprocessor_options: dict[str, Any] = {
            key: value
            for key, value in options.items()
            if key in PreprocessorOptions.__annotations__ and value is not None
        }
        self.sampling_params = options.get("sampling_params")
        if not isinstance(self.sampling_params, SamplingParams | None):
            raise InputError(
                f"sampling_params must be a SamplingParams, not {describe(self.sampling_params)}"
            )
        self._preprocessor = model if isinstance(model, InputPreprocessor) else None
        self.limits = self._limits()
        self._refuse_unusable_options()

        self.started: Runtime | None = None
        self._loading = threading.Lock()
        self._starting: asyncio.Task[Runtime] | None = None
        self._closing: asyncio.Task[None] | None = None

    def preprocessor(self) -> InputPreprocessor:
        with self._loading:
            if self._preprocessor is None:
                self._preprocessor = InputPreprocessor.from_pretrained(
                    cast(Any, self._model),
                    dtype=None if self._dtype == "auto" else self._dtype,
                    **self._preprocessor_options,
                )
            return self._preprocessor

    def pipeline(self) -> Pipeline:
        return pipeline_of(self.preprocessor())

    async def runtime(self) -> Runtime:
        if self._closing is not None:
            raise EngineError(CLOSED)
        if self._starting is None or (self._starting.done() and self.started is None):
            self._starting = asyncio.create_task(self._start())
        starting = self._starting
        if starting.get_loop() is not asyncio.get_running_loop():
            raise EngineError(
                "this bridge was started on another event loop; open it inside the loop that "
                "uses it, or use Bridge, which has a loop of its own"
            )
        if not starting.done():
            # Unlike awaiting the task, this leaves it running for the others if we are cancelled.
            await asyncio.wait([starting])
        if starting.cancelled():
            raise EngineError(CLOSED)
        return starting.result()

    async def aclose(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def _start(self) -> Runtime:
        preprocessor = await asyncio.to_thread(self.preprocessor)
        setup = EngineSetup(
            preprocessor=preprocessor,
            loaded_model=pipeline_of(preprocessor).loaded_model,
            dtype=self._dtype,
            device=self._device,
            options=self._engine_options,
        )
        engine = await open_engine(self._choice, setup)
        self.started = Runtime(pipeline_of(preprocessor), engine, self._timeout)
        return self.started

    async def _close(self) -> None:
        if self._starting is not None and not self._starting.done():
            self._starting.cancel()
            await asyncio.wait([self._starting])
        if self.started is not None:
            await self.started.aclose()
        elif isinstance(self._choice, Engine):
            await self._choice.aclose()

    def _limits(self) -> Limits:
        if self._preprocessor is not None:
            return self._preprocessor.limits
        limits = self._preprocessor_options.get("limits", DEFAULT_LIMITS)
        if not isinstance(limits, Limits):
            raise InputError(f"limits must be a Limits, not {describe(limits)}")
        return limits

    def _refuse_unusable_options(self) -> None:
        if self._preprocessor is not None and self._preprocessor_options:
            raise InputError(
                f"{min(self._preprocessor_options)} cannot go with a ready preprocessor; "
                "give it to InputPreprocessor.from_pretrained"
            )
        if isinstance(self._choice, Engine) and (self._engine_options or self._device):
            name = "engine_options" if self._engine_options else "device"
            raise InputError(f"{name} cannot go with a ready engine; give it to the engine")
