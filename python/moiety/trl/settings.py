"""Turns the sampling settings of a TRL trainer's config into request fields."""

from typing import Any

from moiety.errors import Error

# The fields that decide whose samples come back, how many, and what their log-probabilities mean.
_FIXED = {"adapter", "fit_context", "logprobs_mode", "n", "raise_errors", "resumed_tokens", "seed"}


def end_tokens(trainer: Any) -> list[int]:
    """The tokens that end a completion. TRL counts any other ending as a truncation."""
    return list(getattr(trainer, "eos_token_ids", None) or [trainer.processing_class.eos_token_id])


def request_fields(trainer: Any) -> dict[str, Any]:
    """The client refuses, by name, any of `generation_kwargs` that is not a request field."""
    args = trainer.args
    extra = args.generation_kwargs or {}
    if fixed := extra.keys() & _FIXED:
        raise Error(f"generation_kwargs cannot set {min(fixed)!r}, which comes from the trainer")
    if args.vllm_structured_outputs_regex is not None:
        raise Error("vllm_structured_outputs_regex is set, but the engine has no structured outputs")
    fields = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "logprobs_mode": "temperature_logprobs",
        "fit_context": True,
    }
    # The trainer's end tokens take the place of the engine's.
    ends = [] if extra.get("ignore_eos") else end_tokens(trainer)
    return {**fields, **extra, "ignore_eos": True, "stop_token_ids": [*ends, *(extra.get("stop_token_ids") or ())]}
