"""The engine as the event loop sees it."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import AsyncGenerator, Callable
from collections.abc import Sequence as Items
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.transformers.adapters import (
    AdapterFiles,
    Adapters,
    find_adapter,
)
from promptwire.engine_bridge._engines.transformers.borrowed import BorrowedModel
from promptwire.engine_bridge._engines.transformers.capabilities import CAPABILITIES
from promptwire.engine_bridge._engines.transformers.extra_args import checked_extra_args
from promptwire.engine_bridge._engines.transformers.grammar import GrammarCompiler
from promptwire.engine_bridge._engines.transformers.loading import Options, load_model
from promptwire.engine_bridge._engines.transformers.mailbox import Mailbox
from promptwire.engine_bridge._engines.transformers.media import Media
from promptwire.engine_bridge._engines.transformers.network import Network
from promptwire.engine_bridge._engines.transformers.scheduler import Scheduler
from promptwire.engine_bridge._engines.transformers.scoring import score_batch, scoring_batches
from promptwire.engine_bridge._engines.transformers.sequence import Sequence
from promptwire.engine_bridge._engines.transformers.worker import Worker
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, TokenInputs, UnsupportedError
from promptwire.preprocess import ModelInfo, pipeline_of

_T = TypeVar("_T")


class TransformersEngine:
    """Making one loads the model, so it is made off the event loop."""

    def __init__(self, setup: EngineSetup) -> None:
        options = Options.checked(setup.options)
        self._info = info = setup.preprocessor.model
        self._network: Network | None = Network(load_model(setup, options))
        self.capabilities = _capabilities(self._network, info)
        self._pipeline = pipeline_of(setup.preprocessor)
        self._adapters = Adapters()
        self._grammars = GrammarCompiler(
            setup.preprocessor.tokenizer, info.vocab_size, info.eos_token_ids
        )
        borrowed = None if setup.loaded_model is None else BorrowedModel(self._network.model)
        self._borrowed = borrowed
        self._evaluating = borrowed.evaluating if borrowed else contextlib.nullcontext
        self._scheduler = Scheduler(options, lambda: borrowed.version() if borrowed else 0)
        self._mailbox = mailbox = Mailbox()
        self._worker = Worker(self._scheduler, self._evaluating, mailbox.flush, mailbox.close)
        # The worker holds no reference to the engine, so one that is dropped ends its thread.
        weakref.finalize(self, self._worker.stop)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        network, params = self._base(), request.params
        self._check(network)
        extra = checked_extra_args(request, self._info.vocab_size)
        grammar = None
        if params.structured_outputs is not None:
            grammar = await asyncio.to_thread(
                self._grammars.compile, params.structured_outputs, params.stop_token_ids
            )
        if params.lora_adapter is not None:
            files = await asyncio.to_thread(find_adapter, params.lora_adapter)
            network = await self._call(partial(self._adapted, network, files))
        scheduler = self._scheduler
        with self._mailbox.address() as inbox:
            send = partial(self._mailbox.post, inbox)
            media = Media(request.inputs, self._pipeline)
            sequence = Sequence(request, network, media, extra, grammar, send)
            self._worker.submit(lambda: scheduler.waiting.append(sequence))
            try:
                while True:
                    output = await inbox.get()
                    if isinstance(output, Exception):
                        raise output
                    yield output
                    if output.finish_reason is not None:
                        return
            finally:
                sequence.ended = True

    async def score(self, pairs: Items[TokenInputs]) -> list[float]:
        network = self._base()
        scores = [0.0] * len(pairs)
        for group in scoring_batches(network, pairs):
            found = await self._call(partial(score_batch, network, [pairs[i] for i in group]))
            for index, score in zip(group, found, strict=True):
                scores[index] = score
        return scores

    async def embed(self, token_ids: Items[int]) -> Tensor:
        network, ids = self._base(), list(token_ids)

        def rows() -> Tensor:
            # Autograd refuses a tensor made in inference mode, and the caller may train with it.
            with torch.inference_mode(False), torch.no_grad():
                return network.embed(network.tensor([ids]))[0].detach().cpu()

        return await self._call(rows)

    async def release(self, session_id: str) -> None:
        if self._network is not None:
            self._worker.submit(partial(self._scheduler.prefixes.release, session_id))

    async def aclose(self) -> None:
        network, self._network = self._network, None
        if network is None:
            return
        on_accelerator = network.device.type != "cpu"
        del network
        self._adapters = Adapters()
        # This may run at exit, when no thread can be started to wait on the worker's.
        with contextlib.suppress(EngineError), self._mailbox.address() as inbox:
            self._worker.stop()
            await inbox.get()
        self._worker.join()
        if on_accelerator:
            torch.accelerator.empty_cache()

    def _base(self) -> Network:
        if self._network is None:
            raise EngineError("the engine is closed")
        return self._network

    def _check(self, network: Network) -> None:
        if network.model.config.model_type == "recurrent_gemma":
            raise UnsupportedError(
                "RecurrentGemma keeps a reply's state inside its layers, so requests would mix"
            )

    def _adapted(self, base: Network, files: AdapterFiles) -> Network:
        return self._adapters.network(
            base, self._borrowed.version() if self._borrowed else 0, files
        )

    async def _call(self, function: Callable[[], _T]) -> _T:
        """Run `function` on the worker's thread, between two steps."""
        mailbox, evaluating = self._mailbox, self._evaluating

        def task() -> None:
            try:
                with evaluating():
                    mailbox.post(inbox, function())
            except Exception as error:
                mailbox.post(inbox, error)

        with mailbox.address() as inbox:
            self._worker.submit(task)
            result: _T | Exception = await inbox.get()
        if isinstance(result, Exception):
            raise result
        return result


def _capabilities(network: Network, model: ModelInfo) -> Capabilities:
    """What the engine can do with this model."""
    lacking = {}
    if "token_type_ids" not in network.arguments:
        lacking["token_type_ids"] = "this model takes none"
    if "inputs_embeds" not in network.arguments:
        for feature in ("embeds", "mixed_embeds", "embeds_prompt_logprobs"):
            lacking[feature] = "this model takes only ids"
    if model.task != "score":
        lacking["score"] = "this model is no cross encoder"
    return dataclasses.replace(
        CAPABILITIES,
        features=CAPABILITIES.features.difference(lacking),
        refusals={**CAPABILITIES.refusals, **lacking},
    )
