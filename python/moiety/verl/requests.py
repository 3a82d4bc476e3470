"""Converts verl's sampling parameters to request fields, and a sample to verl's `TokenOutput`."""

from typing import Any

from verl.workers.rollout.replica import TokenOutput

from moiety.errors import Error
from moiety.sample import Sample


def request_fields(rollout: Any, sampling_params: dict[str, Any], prompt_length: int, context: int) -> dict[str, Any]:
    """The keywords of `generate`. Parameters that verl does not define pass through, and the client checks them."""
    fields = {
        "temperature": rollout.temperature,
        "top_k": rollout.top_k,
        "top_p": rollout.top_p,
        "repetition_penalty": rollout.repetition_penalty,
        "ignore_eos": rollout.ignore_eos,
        "logprobs_mode": rollout.logprobs_mode,
        "return_routed_experts": rollout.enable_rollout_routing_replay,
    } | {name: value for name, value in sampling_params.items() if value is not None}
    if fields.get("n", 1) != 1:
        raise Error(f"sampling_params has n={fields['n']}, but verl takes one sample from each call")
    fields.pop("logprobs", None)  # verl means the sampled tokens' log-probabilities, which always come.
    fields.pop("detokenize", None)
    budget = min(rollout.response_length, rollout.prompt_length + rollout.response_length - prompt_length)
    limit = fields.pop("max_tokens", fields.pop("max_new_tokens", budget))
    return fields | {"max_tokens": max(1, min(limit, context - prompt_length))}


def token_output(sample: Sample, live_version: int, *, with_logprobs: bool) -> TokenOutput:
    """verl's `global_steps` is the version of what it trains: the adapter if there is one, or else the base weights."""
    versions = [span.base if span.adapter is None else span.adapter for span in sample.versions] or [live_version]
    extra: dict[str, Any] = {
        "global_steps": versions[-1],
        "min_global_steps": min(versions),
        "max_global_steps": max(versions),
        "num_cached_tokens": sample.cached_tokens,
    }
    if sample.prompt_logprobs is not None:
        extra |= _prompt_scores(sample, sample.prompt_logprobs)
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=sample.logprobs if with_logprobs else None,
        routed_experts=sample.routed_experts if sample.token_ids else None,
        stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
        extra_fields=extra,
    )


def _prompt_scores(sample: Sample, own_logprobs: list[float | None]) -> dict[str, list[Any]]:
    """Row i scores position i + 1: its top tokens if any were asked for, or else its own. The last row is padding."""
    ids: list[Any] = sample.prompt_top_token_ids or [[token] for token in sample.prompt_token_ids]
    logprobs: list[Any] = sample.prompt_top_logprobs or [[logprob] for logprob in own_logprobs]
    width = len(ids[-1] or [0])
    return {"prompt_ids": [*ids[1:], [0] * width], "prompt_logprobs": [*logprobs[1:], [0.0] * width]}
