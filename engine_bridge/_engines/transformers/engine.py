"""The engine's entry points, which are called on the event loop."""

import asyncio
import dataclasses
import weakref
from collections import abc

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.transformers.capabilities import CAPABILITIES
from promptwire.engine_bridge._engines.transformers.extra_args import checked_extra_args
from promptwire.engine_bridge._engines.transformers.model import (
    Adapters,
    BorrowedModel,
    Network,
    Options,
    PromptMedia,
    find_adapter,
    load_model,
    score_batch,
    scoring_batches,
)
from promptwire.engine_bridge._engines.transformers.sampling import GrammarCompiler, Sequence
from promptwire.engine_bridge._engines.transformers.scheduling import Worker
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest
from promptwire.inputs import EngineError, TokenInputs, UnsupportedError
from promptwire.preprocess import ModelInfo, pipeline_of


class TransformersEngine:
    """An `Engine` that checks requests on the event loop and runs them on its worker thread.

    The constructor loads the model, so it must not be called on the event loop.
    """

    def __init__(self, setup: EngineSetup) -> None:
        options = Options.checked(setup.options)
        self._info = info = setup.preprocessor.model
        self._network: Network | None = Network(load_model(setup, options))
        self.capabilities = _capabilities(self._network, info)
        self._pipeline = pipeline_of(setup.preprocessor)
        self._grammars = GrammarCompiler(setup.preprocessor.tokenizer, info)
        borrowed = BorrowedModel(None if setup.loaded_model is None else self._network.model)
        self._adapters = Adapters(borrowed)
        self._worker = Worker(options, borrowed)
        # The worker holds no reference to the engine, so dropping the engine ends the thread.
        weakref.finalize(self, self._worker.stop)

    async def generate(self, request: EngineRequest) -> abc.AsyncGenerator[EngineOutput, None]:
        network, params = self._base(), request.params
        if network.model.config.model_type == "recurrent_gemma":
            raise UnsupportedError(
                "RecurrentGemma keeps a reply's state inside its layers, so requests would mix"
            )
        extra = checked_extra_args(request, self._info.vocab_size)
        grammar = None
        if params.structured_outputs is not None:
            grammar = await self._grammars.compile(params.structured_outputs, params.stop_token_ids)
        if params.lora_adapter is not None:
            files = await asyncio.to_thread(find_adapter, params.lora_adapter)
            network = await self._worker.call(self._adapters.network, network, files)
        media = PromptMedia(request.inputs, self._pipeline)
        with self._worker.mailbox.open_inbox() as inbox:
            sequence = Sequence(request, network, media, extra, grammar, inbox.post)
            self._worker.add(sequence)
            try:
                while True:
                    output: EngineOutput = await inbox.get()
                    yield output
                    if output.finish_reason is not None:
                        return
            finally:
                sequence.ended = True

    async def score(self, pairs: abc.Sequence[TokenInputs]) -> list[float]:
        network = self._base()
        scores = [0.0] * len(pairs)
        for group in scoring_batches(network, pairs):
            found = await self._worker.call(score_batch, network, [pairs[i] for i in group])
            for index, score in zip(group, found, strict=True):
                scores[index] = score
        return scores

    async def embed(self, token_ids: abc.Sequence[int]) -> Tensor:
        return await self._worker.call(self._base().embed_for_caller, list(token_ids))

    async def release(self, session_id: str) -> None:
        if self._network is not None:
            self._worker.release(session_id)

    async def aclose(self) -> None:
        network, self._network = self._network, None
        if network is None:
            return
        on_accelerator = network.device.type != "cpu"
        del network
        await self._worker.aclose()
        self._adapters.clear()
        if on_accelerator:
            torch.accelerator.empty_cache()

    def _base(self) -> Network:
        """The model without an adapter."""
        if self._network is None:
            raise EngineError("the engine is closed")
        return self._network


def _capabilities(network: Network, model: ModelInfo) -> Capabilities:
    """The engine's capabilities, without the features that this model lacks."""
    missing = {}
    if "token_type_ids" not in network.arguments:
        missing["token_type_ids"] = "this model takes none"
    if "inputs_embeds" not in network.arguments:
        for feature in ("embeds", "mixed_embeds", "embeds_prompt_logprobs"):
            missing[feature] = "this model takes only ids"
    if model.task != "score":
        missing["score"] = "this model is no cross encoder"
    return dataclasses.replace(
        CAPABILITIES,
        features=CAPABILITIES.features.difference(missing),
        refusals={**CAPABILITIES.refusals, **missing},
    )
