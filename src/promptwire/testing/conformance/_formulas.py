"""The definition of each sampling parameter, as simple formulas."""

from collections import Counter
from collections.abc import Sequence

import torch

from promptwire.engine_bridge import LogprobsMode
from promptwire.inputs import SamplingParams
from promptwire.testing.conformance._reference import Reference


def adjusted(
    logits: torch.Tensor,
    params: SamplingParams,
    prompt: Sequence[int],
    reply: Sequence[int],
    reference: Reference,
) -> torch.Tensor:
    """The scores at each step of a reply, after the biases, bans and penalties."""
    scores = logits.clone()
    banned = [
        reference.encode(space + word, first=False)
        for word in params.bad_words
        for space in ("", " ")
    ]
    stops = {*params.stop_token_ids, *(() if params.ignore_eos else reference.end_ids)}
    if params.allowed_token_ids:
        allowed = list(params.allowed_token_ids)
        scores.fill_(-torch.inf)[:, allowed] = logits[:, allowed]
    for step, row in enumerate(scores):
        before = list(reply[:step])
        for token, bias in params.logit_bias.items():
            row[token] += bias
        for *start, last in banned:
            if not start or before[-len(start) :] == start:
                row[last] = -torch.inf
        if step < params.min_tokens:
            row[list(stops)] = -torch.inf
        for token in {*prompt, *before}:
            row[token] *= params.repetition_penalty ** (-1 if row[token] > 0 else 1)
        for token, count in Counter(before).items():
            row[token] -= params.presence_penalty + count * params.frequency_penalty
    return scores


def distribution(scores: torch.Tensor, params: SamplingParams, slack: float = 0) -> torch.Tensor:
    """The probabilities at each step. `slack` also keeps ids that rounding could let through."""
    scores = scores.double()
    best = scores.max(-1, keepdim=True).values
    probs = (scores / params.temperature).softmax(-1)
    probs[((scores - best + slack) / params.temperature).exp() < params.min_p] = 0
    if params.top_k:
        probs[scores + slack < scores.topk(params.top_k).values[:, -1:]] = 0
    if params.top_p < 1:
        ranked, order = (probs / probs.sum(-1, keepdim=True)).sort(descending=True)
        covered = ranked.cumsum(-1) - ranked >= params.top_p + slack
        probs[covered.scatter(-1, order, covered)] = 0
    return probs / probs.sum(-1, keepdim=True)


def reported_logprobs(
    logits: torch.Tensor, params: SamplingParams, mode: LogprobsMode
) -> torch.Tensor:
    """The logprobs of a sampled reply that has no biases or penalties.

    An id that a filter removes keeps a finite value here, since rounding may have let it through.
    """
    if mode == "raw":
        return logits.log_softmax(-1)
    scaled = logits / params.temperature
    kept = scaled.masked_fill(distribution(logits, params) == 0, -torch.inf)
    return scaled - kept.logsumexp(-1, keepdim=True)


def deviation(probs: torch.Tensor, sampled: Sequence[int]) -> float:
    """The z-score of the sampled ids' log-likelihood, if they were drawn from `probs`."""
    logs = probs.clamp_min(1e-300).log()
    mean = (probs * logs).sum(-1)
    variance = (probs * (logs - mean[:, None]) ** 2).sum()
    observed = logs[range(len(sampled)), sampled]
    # Skip an id with probability 0: it lies at the edge of a cut-off, and rounding decided.
    counted = probs[range(len(sampled)), sampled] > 0
    return float((observed - mean)[counted].sum() / variance.sqrt().clamp_min(1e-6))
