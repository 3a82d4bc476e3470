"""Sampling masks, read from a sample's alternatives: in processed log-probabilities, a truncated token has -inf."""

import math

from moiety.request_schema import MAX_ALTERNATIVES
from moiety.sample import Sample

MAX_TOP_K = MAX_ALTERNATIVES - 1  # One more alternative must show that the mask ends there.
_ROOM_FOR_TIES = 16  # Top-k also keeps the tokens that tie with its last one.


def truncates(temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None) -> bool:
    """Whether some tokens cannot be drawn. At temperature 0, log-probabilities are over all tokens nonetheless."""
    return temperature != 0 and ((top_k or 0) > 0 or (top_p or 1) < 1 or (min_p or 0) > 0)


def mask_width(top_k: int | None, vocabulary: int) -> int:
    """How many alternatives to ask for, so that they hold every token that could be drawn, or 0 if none would do."""
    return min(top_k + _ROOM_FOR_TIES, MAX_ALTERNATIVES, vocabulary) if top_k and 0 < top_k <= MAX_TOP_K else 0


def drawable(sample: Sample) -> list[dict[int, float]]:
    """At each generated token, the log-probabilities of the alternatives that could be drawn, best first."""
    if not (sample.top_token_ids and sample.top_logprobs):
        return [{} for _ in sample.token_ids]
    rows = zip(sample.top_token_ids, sample.top_logprobs, strict=True)
    return [{token: logprob for token, logprob in zip(*row, strict=True) if logprob > -math.inf} for row in rows]


def sampling_mask(sample: Sample) -> list[list[int]]:
    """Each row has the sampled token, even if more tokens tied than there are alternatives."""
    return [list(row | {token: 0.0}) for token, row in zip(sample.token_ids, drawable(sample), strict=True)]
