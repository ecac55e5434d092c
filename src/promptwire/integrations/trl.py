"""Rollouts for TRL's `GRPOTrainer`, from a bridge on any engine."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from promptwire.engine_bridge import AsyncSession, Bridge
from promptwire.inputs import ChatPrompt, ContextLengthError, InputError, SamplingParams
from promptwire.inputs._system.concurrency import all_or_none
from promptwire.inputs._values import check_int, checks_keywords, describe

if TYPE_CHECKING:
    from trl.trainer.grpo_trainer import GRPOTrainer

__all__ = ["rollout_func"]

_Messages: TypeAlias = list[dict[str, Any]]
_Feedback: TypeAlias = _Messages | str | None
_Environment: TypeAlias = Callable[[_Messages], _Feedback | Awaitable[_Feedback]]


@checks_keywords
def rollout_func(
    bridge: Bridge,
    *,
    tools: Sequence[Callable[..., object]] = (),
    environment: _Environment | None = None,
    max_turns: int = 8,
    params: SamplingParams | None = None,
    sleep: bool = False,
    folder: str | os.PathLike[str] | None = None,
) -> Callable[[list[Any], GRPOTrainer], dict[str, Any]]:
    """Make the function that `GRPOTrainer` takes as its `rollout_func`.

    Whenever the trainer has taken a step, its weights go to the bridge before the next rollouts.
    The ids of tool results and of other feedback are masked out of the loss. A reward function
    that has the argument `conversations` gets each rollout's messages.

    Args:
        bridge: Samples the rollouts. Open it with `logprobs_mode="processed"`.
        tools: Functions, plain or async, that the model may call. An exception in one is shown to
            the model as the call's result. Give the trainer itself no tools.
        environment: Gets the conversation after a reply that calls no tool. It returns the next
            messages, a user's text, or `None` to end the rollout. It may be async.
        max_turns: The most replies in one rollout.
        params: How to sample. By default this comes from the trainer's config. Its `max_tokens`
            bounds each reply, and the config's `max_completion_length` the whole rollout.
        sleep: Put the engine to sleep between rollouts, so that the trainer has the GPU.
        folder: For a server, which loads only checkpoints: where to save the weights for it.

    Raises:
        InputError: `bridge` is no blocking `Bridge`.
    """
    if not isinstance(bridge, Bridge):
        raise InputError(f"bridge must be a blocking Bridge, not {describe(bridge)}")
    named_tools = {tool.__name__: tool for tool in tools}
    max_turns = check_int(max_turns, "max_turns", 1)
    loaded_step: int | None = None
    root: AsyncSession | None = None

    def roll_out(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        nonlocal loaded_step, root
        config: Any = trainer.args
        if trainer.tools:
            raise InputError("give the tools to rollout_func alone, and none to GRPOTrainer")
        if (step := trainer.state.global_step) != loaded_step:
            model = trainer.accelerator.unwrap_model(trainer.model)
            if folder is not None:
                model.save_pretrained(folder)
            bridge.update_weights(folder or model, version=f"step-{step}")
            # Each process and each step draws its own noise, also after a restart.
            seed = hash((config.seed, trainer.accelerator.process_index, step))
            loaded_step, root = step, bridge.async_bridge.session(seed=seed)
        assert root is not None
        rollout = _Rollout(
            named_tools,
            environment,
            max_turns,
            params or _params_of(config),
            config.max_completion_length or bridge.max_model_len,
            config.chat_template_kwargs or {},
        )
        if sleep:
            bridge.wake()
        rows = bridge.run(all_or_none([rollout.run(root.fork(), prompt) for prompt in prompts]))
        if sleep:
            bridge.sleep()
        return {key: [row[key] for row in rows] for key in rows[0]}

    return roll_out


def _params_of(config: Any) -> SamplingParams:
    params = SamplingParams(
        max_tokens=None,
        temperature=config.temperature,
        top_p=config.top_p,
        top_k=config.top_k,
        min_p=config.min_p or 0,
        repetition_penalty=config.repetition_penalty,
    )
    return params.replace(**config.generation_kwargs or {})


@dataclass(frozen=True)
class _Rollout:
    tools: Mapping[str, Callable[..., object]]
    environment: _Environment | None
    max_turns: int
    params: SamplingParams
    max_completion_length: int
    template_variables: Mapping[str, object]

    async def run(self, session: AsyncSession, prompt: str | _Messages) -> dict[str, object]:
        """One rollout, under the keys that the trainer reads."""
        async with session:
            await self._converse(session, prompt)
        start = session.turns[0].reply_start
        end = start + self.max_completion_length
        # Feedback that left no room for a reply is no part of the rollout.
        kept = session.fork(turns=sum(turn.reply_start < end for turn in session.turns))
        return {
            "prompt_ids": kept.token_ids[:start],
            "completion_ids": kept.token_ids[start:end],
            "logprobs": kept.logprobs[start:end],
            "env_mask": list(map(int, kept.sampled_mask[start:end])),
            "conversations": kept.messages,
        }

    async def _converse(self, session: AsyncSession, prompt: str | _Messages) -> None:
        if isinstance(prompt, str):
            if self.tools or self.environment:
                raise InputError("tools and an environment need prompts that are lists of messages")
            await session.complete(prompt, self._params_within(self.max_completion_length))
            return
        chat: ChatPrompt = {"messages": prompt, "chat_template_kwargs": self.template_variables}
        if self.tools:
            chat["tools"] = list(self.tools.values())
        result = await session.complete(chat, self._params_within(self.max_completion_length))
        for _ in range(self.max_turns - 1):
            turns = session.turns
            room = self.max_completion_length - (turns[-1].end - turns[0].reply_start)
            if room <= 0 or not (feedback := await self._feedback(session, result.message or {})):
                return
            try:
                result = await session.complete({"messages": feedback}, self._params_within(room))
            except ContextLengthError:
                return

    def _params_within(self, room: int) -> SamplingParams:
        most = min(room, self.params.max_tokens or room)
        return self.params.replace(max_tokens=most, min_tokens=min(most, self.params.min_tokens))

    async def _feedback(self, session: AsyncSession, reply: Mapping[str, Any]) -> _Messages | None:
        if calls := reply.get("tool_calls"):
            return [await self._answer(call) for call in calls]
        feedback = self.environment and await _call(self.environment, session.messages)
        return [{"role": "user", "content": feedback}] if isinstance(feedback, str) else feedback

    async def _answer(self, call: Mapping[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if name not in self.tools:
                raise LookupError(f"there is no tool named {name!r}")
            result = await _call(self.tools[name], **arguments)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        content = result if isinstance(result, str) else json.dumps(result, default=str)
        return {"role": "tool", "name": name, "tool_call_id": call.get("id"), "content": content}


async def _call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> Any:
    """Call a plain function on a thread, so that it holds up no other rollout."""
    result = await asyncio.to_thread(function, *arguments, **keywords)
    return await result if inspect.isawaitable(result) else result
