"""The keywords that follow from GenerateRequest, written by scripts/generate_stubs.sh."""

from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import Optional as _Optional, TypedDict


class MessageKeywords(TypedDict, total=False):
    temperature: _Optional[float]
    top_p: _Optional[float]
    top_k: _Optional[int]
    min_p: _Optional[float]
    repetition_penalty: _Optional[float]
    n: _Optional[int]
    stop_token_ids: _Optional[_Iterable[int]]
    ignore_eos: bool
    prompt_logprobs: _Optional[int]
    logprobs_mode: _Optional[str]
    return_routed_experts: bool
    logprobs: _Optional[int]
    min_tokens: _Optional[int]
    logit_bias: _Optional[_Mapping[int, float]]
    presence_penalty: _Optional[float]
    frequency_penalty: _Optional[float]
    cache_salt: _Optional[str]
    priority: _Optional[int]
