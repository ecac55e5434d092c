"""The engine's entry points, which are called on the event loop."""

import asyncio
import dataclasses
import uuid
import weakref
from collections import abc
from contextlib import contextmanager

import torch
from torch import Tensor

from promptwire.engine_bridge._engines.shared import EngineSetup
from promptwire.engine_bridge._engines.transformers.capabilities import CAPABILITIES, ExtraArgs
from promptwire.engine_bridge._engines.transformers.extra_args import checked_extra_args
from promptwire.engine_bridge._engines.transformers.model import (
    Adapters,
    BorrowedModel,
    Network,
    Options,
    ParkedWeights,
    PromptMedia,
    find_adapter,
    load_model,
    prepare_update,
    score_batch,
    scoring_batches,
    why_weights_are_fixed,
)
from promptwire.engine_bridge._engines.transformers.request_size import check_size
from promptwire.engine_bridge._engines.transformers.sampling import (
    Grammar,
    GrammarCompiler,
    Sequence,
)
from promptwire.engine_bridge._engines.transformers.scheduling import Inbox, Worker
from promptwire.engine_bridge._protocol import Capabilities, EngineOutput, EngineRequest, Likelihood
from promptwire.engine_bridge._weights import Weights
from promptwire.inputs import (
    EngineError,
    ProcessorInputs,
    SamplingParams,
    TokenInputs,
    UnsupportedError,
)
from promptwire.preprocess import pipeline_of


class TransformersEngine:
    """An `Engine` that checks requests on the event loop and runs them on its worker thread.

    The constructor loads the model, so it must not be called on the event loop.
    """

    def __init__(self, setup: EngineSetup) -> None:
        self._options = options = Options.checked(setup.options)
        self._info = info = setup.preprocessor.model
        self._network: Network | None = Network(load_model(setup, options))
        self.capabilities = _capabilities(self._network, setup)
        self._pipeline = pipeline_of(setup.preprocessor)
        self._grammars = GrammarCompiler(setup.preprocessor.tokenizer, info)
        borrowed = BorrowedModel(None if setup.loaded_model is None else self._network.model)
        self._adapters = Adapters(borrowed)
        self._is_borrowed = setup.loaded_model is not None
        self._parked = ParkedWeights()
        self._updates = 0
        self._worker = Worker(options, self._network, borrowed)
        # The worker holds no reference to the engine, so dropping the engine ends the thread.
        weakref.finalize(self, self._worker.stop)

    async def generate(self, request: EngineRequest) -> abc.AsyncGenerator[EngineOutput, None]:
        network, params = self._base(), request.params
        extra = checked_extra_args(request, self._info.vocab_size)
        grammar = None
        if params.structured_outputs is not None:
            grammar = await self._grammars.compile(params.structured_outputs, params.stop_token_ids)
        if params.lora_adapter is not None:
            files = await asyncio.to_thread(find_adapter, params.lora_adapter)
            network = await self._worker.call(self._adapters.network, network, files)
        with self._running(request, network, extra, grammar, []) as inbox:
            while True:
                output: EngineOutput = await inbox.get()
                yield output
                if output.finish_reason is not None:
                    return

    async def loglikelihood(
        self, context: ProcessorInputs, continuations: abc.Sequence[abc.Sequence[int]]
    ) -> list[Likelihood]:
        id_lists = [list(ids) for ids in continuations]
        request = EngineRequest(
            request_id=uuid.uuid4().hex,
            inputs=context,
            params=SamplingParams(),
            max_tokens=max(map(len, id_lists)),
        )
        with self._running(request, self._base(), {}, None, id_lists) as inbox:
            likelihoods: list[Likelihood] = await inbox.get()
        return likelihoods

    @contextmanager
    def _running(
        self,
        request: EngineRequest,
        network: Network,
        extra: ExtraArgs,
        grammar: Grammar | None,
        continuations: list[list[int]],
    ) -> abc.Iterator[Inbox]:
        """Hand a request to the worker, and abort it when the block is left."""
        if network.model.config.model_type == "recurrent_gemma":
            raise UnsupportedError(
                "RecurrentGemma keeps a reply's state inside its layers, so requests would mix"
            )
        with self._worker.mailbox.open_inbox() as inbox:
            sequence = Sequence(
                request=request,
                network=network,
                media=PromptMedia(request.inputs, self._pipeline),
                send=inbox.post,
                extra=extra,
                grammar=grammar,
                logprobs_mode=self.capabilities.logprobs_mode,
                max_beam_tokens=self._options.max_beam_tokens,
                continuations=continuations,
            )
            check_size(sequence, self._options, self._pipeline.limits, self._info.vocab_size)
            self._worker.add(sequence)
            try:
                yield inbox
            finally:
                sequence.ended = True

    async def score(self, pairs: abc.Sequence[TokenInputs]) -> list[float]:
        network, updates = self._base(), self._updates
        scores = [0.0] * len(pairs)
        for group in scoring_batches(network, pairs):
            found = await self._worker.call(score_batch, network, [pairs[i] for i in group])
            for index, score in zip(group, found, strict=True):
                scores[index] = score
        # Scores are compared with each other, so all must come from the same weights.
        return scores if updates == self._updates else await self.score(pairs)

    async def embed(self, token_ids: abc.Sequence[int]) -> Tensor:
        return await self._worker.call(self._base().embed_for_caller, list(token_ids))

    async def release(self, session_id: str) -> None:
        if self._network is not None:
            self._worker.release(session_id)

    async def check_weights(self, weights: Weights) -> None:
        await asyncio.to_thread(prepare_update, self._base().model, weights)

    async def load_weights(self, weights: Weights, version: str) -> None:
        copy_weights = await asyncio.to_thread(prepare_update, self._base().model, weights)
        adapters = self._adapters

        def load() -> None:
            adapters.clear()
            copy_weights()

        self._updates += 1
        await self._worker.load_weights(load, version)

    async def reset_cache(self) -> None:
        await self._worker.drop_states()

    async def sleep(self) -> None:
        network = self._base()
        await self._worker.drop_states()
        await self._worker.call(self._adapters.clear)
        if not self._is_borrowed:  # The caller is about to train a borrowed model where it is.
            await self._worker.call(self._parked.park, network.model)
        if network.device.type != "cpu":
            await self._worker.call(torch.accelerator.empty_cache)

    async def wake(self) -> None:
        await self._worker.call(self._parked.restore)

    async def aclose(self) -> None:
        network, self._network = self._network, None
        if network is None:
            return
        on_accelerator = network.device.type != "cpu"
        del network
        await self._worker.aclose()
        self._adapters.clear()
        self._parked.clear()
        if on_accelerator:
            torch.accelerator.empty_cache()

    def _base(self) -> Network:
        """The model without an adapter."""
        if self._network is None:
            raise EngineError("the engine is closed")
        return self._network


def _capabilities(network: Network, setup: EngineSetup) -> Capabilities:
    """The engine's capabilities, without the features that this model lacks."""
    task, modalities = setup.preprocessor.model.task, pipeline_of(setup.preprocessor).modalities
    missing = {
        m: f"this model takes no {m}" for m in ("image", "audio", "video") if m not in modalities
    }
    embeds = ("embeds", "mixed_embeds", "embeds_prompt_logprobs")
    if "inputs_embeds" not in network.arguments or network.is_encoder_decoder:
        missing |= dict.fromkeys(embeds, "this model takes only ids")
    if "token_type_ids" not in network.arguments:
        missing["token_type_ids"] = "this model takes none"
    if not network.is_encoder_decoder:
        missing["encoder_decoder"] = "this is no encoder-decoder model"
    if task != "generate":
        missing |= dict.fromkeys((*embeds, "loglikelihood"), "this model does not generate")
    if task != "score":
        missing["score"] = "this model is no cross encoder"
    if reason := why_weights_are_fixed(network.model):
        missing["update_weights"] = reason
    return dataclasses.replace(
        CAPABILITIES,
        features=CAPABILITIES.features.difference(missing),
        logprobs_mode=setup.logprobs_mode,
        refusals={**CAPABILITIES.refusals, **missing},
    )
