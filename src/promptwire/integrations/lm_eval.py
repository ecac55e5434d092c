"""A model class for lm-evaluation-harness, on a bridge with any engine."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from promptwire.engine_bridge import Bridge
from promptwire.inputs import InputError, SamplingParams
from promptwire.inputs._system import needs_extra
from promptwire.inputs._system.concurrency import all_or_none
from promptwire.inputs._values import check_int, checks_keywords, describe

with needs_extra("lm-eval", "PromptwireLM"):
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

__all__ = ["PromptwireLM"]

_CONTEXTS_AT_ONCE = 64
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]


@checks_keywords
class PromptwireLM(TemplateLM):
    """Pass this as the `model` of `lm_eval.simple_evaluate`.

    It tokenizes and truncates as the harness's own `hf` model does, so the scores are the same.

    Args:
        bridge: Runs the requests. It stays open.
        max_length: The most tokens in a window. The default is the most that the engine can score:
            the model's context on the embedded engine, and two fewer on the others.

    Raises:
        InputError: `bridge` is no blocking `Bridge`.
    """

    def __init__(self, bridge: Bridge, *, max_length: int | None = None) -> None:
        if not isinstance(bridge, Bridge):
            raise InputError(f"bridge must be a blocking Bridge, not {describe(bridge)}")
        super().__init__()
        self._bridge = bridge
        self.tokenizer = bridge.preprocessor.tokenizer
        self.backend = "seq2seq" if bridge.preprocessor.model.is_encoder_decoder else "causal"
        most = bridge.max_model_len - (0 if "loglikelihood" in bridge.capabilities.features else 2)
        self.max_length = (
            most if max_length is None else check_int(max_length, "max_length", 1, most)
        )

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    @property
    def tokenizer_name(self) -> str:
        return self._bridge.preprocessor.model.name.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """The tokenizer's ids. A text that starts with the prefix token gets no special tokens."""
        if add_special_tokens is None:
            prefix = str(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not string.startswith(prefix)
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        return list(ids)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The chat as text, which is how the harness passes it on."""
        return str(
            self.tokenizer.apply_chat_template(
                chat_history,
                chat_template=self._bridge.options.get("chat_template"),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        )

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """The logprob of each whole text, summed over windows that do not overlap."""
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for own in windows for window in own]))
        totals = [sum(score for score, _ in islice(scores, len(own))) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """The reply to each context, up to its first stop string."""
        params = [_sampling_params(request.args[1]) for request in requests]
        prompts = [
            self._cut(self.tok_encode(request.args[0]), (own.max_tokens or 0) + 1)
            for request, own in zip(requests, params, strict=True)
        ]
        replies = []
        results = self._bridge.complete_batch(prompts, params)
        for request, own, result in zip(requests, params, results, strict=True):
            text = str(self.tokenizer.decode(result.token_ids, skip_special_tokens=True))
            replies.append(postprocess_generated_text(text, list(own.stop), None))
            self.cache_hook.add_partial("generate_until", request.args, replies[-1])
        return replies

    def _loglikelihood_tokens(
        self, requests: Sequence[_Pair], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for i, (_, context, continuation) in enumerate(requests):
            by_context[tuple(self._cut(context, len(continuation)))].append(i)
        scores: dict[int, tuple[float, bool]] = {}
        groups = iter(by_context.items())

        async def take_groups() -> None:
            for context, indexes in groups:
                continuations = [requests[i][2] for i in indexes]
                results = await self._bridge.async_bridge.loglikelihood(
                    list(context), continuations
                )
                scores.update(
                    zip(indexes, ((r.logprob, r.is_greedy) for r in results), strict=True)
                )

        self._bridge.run(all_or_none(take_groups() for _ in range(_CONTEXTS_AT_ONCE)))
        for i, (key, _, _) in enumerate(requests):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, scores[i])
        return [scores[i] for i in range(len(requests))]

    def _windows(self, text: str) -> list[_Pair]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, 1
        )
        return [(None, *make_disjoint_window(window)) for window in windows]

    def _cut(self, context: list[int], following: int) -> list[int]:
        """The end of a context that fits with the ids after it, of which the last is not read."""
        room = self.max_length if self.backend == "seq2seq" else self.max_length + 1 - following
        if room < 1:
            raise InputError(
                f"a continuation or reply leaves no room in max_length ({self.max_length})"
            )
        return context[-room:] or [self.prefix_token_id]


def _sampling_params(generation_kwargs: dict[str, object]) -> SamplingParams:
    """A task's `generation_kwargs`. A key that is no sampling parameter is refused by name."""
    fields = dict(normalize_gen_kwargs(generation_kwargs))
    if not fields.pop("do_sample"):
        fields["temperature"] = 0
    if (beams := fields.pop("num_beams", 1)) != 1:
        fields["extra_args"] = {"num_beams": beams}
    stop = [text for text in fields.pop("until") if text]
    return SamplingParams(max_tokens=fields.pop("max_gen_toks"), stop=stop, **fields)
