"""`min_p`, `top_k` and `top_p` in our order, on the likeliest ids of one step."""

import math

from promptwire.inputs import SamplingParams


def filtered(row: dict[int, float], params: SamplingParams, is_scaled: bool) -> dict[int, float]:
    """The logprobs after the temperature and the filters, with `-inf` for a dropped id.

    `row` has at least the `top_k` likeliest ids. `is_scaled` says that the temperature is in it.
    """
    temperature = 1 if is_scaled else params.temperature
    ranked = sorted(row.items(), key=lambda item: -item[1])
    best, lowest = ranked[0][1], ranked[params.top_k - 1][1]
    scores = {token: (value - best) / temperature for token, value in ranked if value >= lowest}
    scores = {token: score for token, score in scores.items() if math.exp(score) >= params.min_p}

    enough = params.top_p * sum(map(math.exp, scores.values())) if params.top_p < 1 else math.inf
    kept, total = {}, 0.0
    for token, score in scores.items():
        kept[token] = score
        if (total := total + math.exp(score)) >= enough:
            break
    return {token: kept.get(token, -math.inf) - math.log(total) for token in row}
