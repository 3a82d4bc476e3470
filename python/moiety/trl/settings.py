"""Turns the sampling settings of a TRL trainer's config into request fields."""

import logging
from collections.abc import Iterable
from typing import Any

from moiety.errors import Error
from moiety.sampling_mask import MAX_TOP_K, mask_width, truncates

# The fields that decide whose samples come back, how many, and what their log-probabilities mean.
_FIXED = {"adapter", "fit_context", "logprobs_mode", "n", "raise_errors", "resumed_tokens", "seed"}
# The fields that change logits in ways that the trainer does not repeat, each with the value that leaves them alone.
_ADJUSTMENTS = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_tokens": 0,
}
_log = logging.getLogger("moiety")


def end_tokens(trainer: Any) -> list[int]:
    """The tokens that end a completion. TRL counts any other ending as a truncation."""
    return list(getattr(trainer, "eos_token_ids", None) or [trainer.processing_class.eos_token_id])


def request_fields(trainer: Any) -> dict[str, Any]:
    """The client refuses, by name, any of `generation_kwargs` that is not a request field."""
    args = trainer.args
    extra = args.generation_kwargs or {}
    if fixed := extra.keys() & _FIXED:
        raise Error(f"generation_kwargs cannot set {min(fixed)!r}, which comes from the trainer")
    fields = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "logprobs_mode": "temperature_logprobs",
        "fit_context": True,
        **extra,
    }
    if fields["max_tokens"] == 0:
        raise Error("max_completion_length, or max_tokens in generation_kwargs, is 0, which leaves nothing to train on")
    # The trainer's end tokens take the place of the engine's, so these two fields are not passed on as they are.
    ignore_eos, stops = extra.get("ignore_eos") or False, extra.get("stop_token_ids") or ()
    if not isinstance(ignore_eos, bool):
        raise Error(f"ignore_eos in generation_kwargs must be True or False, not {ignore_eos!r}")
    if not isinstance(stops, Iterable):
        raise Error(f"stop_token_ids in generation_kwargs must be a list, not {stops!r}")
    return fields | {"ignore_eos": True, "stop_token_ids": [*([] if ignore_eos else end_tokens(trainer)), *stops]}


def mask_fields(trainer: Any, vocabulary: int, *, warn: bool = False) -> dict[str, Any]:
    """The further fields that give sampling masks, if the trainer's correction wants them and they can be had."""
    fields = request_fields(trainer)
    corrects = getattr(trainer, "vllm_importance_sampling_correction", False)
    if not (corrects and truncates(*(fields[name] for name in ("temperature", "top_k", "top_p", "min_p")))):
        return {}
    width = mask_width(fields["top_k"], vocabulary)
    adjusted = [name for name, neutral in _ADJUSTMENTS.items() if fields.get(name) not in (None, neutral)]
    if width and not adjusted:
        return {"logprobs": width, "logprobs_mode": "processed_logprobs"}
    if warn:
        need = f"no {adjusted[0]}" if adjusted else f"a top_k from 1 to {MAX_TOP_K}"
        _log.warning("The importance-sampling correction leaves out truncation, since sampling masks need %s", need)
    return {}
