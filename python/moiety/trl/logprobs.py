"""Compares the engine's log-probabilities with the trainer's."""

from typing import Any, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt
import torch

from moiety.sample import Sample
from moiety.sampling_mask import sampling_mask

# The mean gap in log-probability that each number format can explain, at a temperature of 1.
_MAX_GAPS = {"float32": 0.01, "bfloat16": 0.1, "fp8": 0.3, "mxfp4": 0.75, "int4": 0.75, "bitsandbytes": 0.75}
# The agreement check scores this many tokens of a completion, in a padded batch of this many tokens.
_CHECKED_COMPLETION, _CHECKED_BATCH = 256, 2048


class _Masked(TypedDict, total=False):
    env_mask: list[list[int]]  # Only if a prompt was too long. TRL leaves the tokens marked 0 out of the loss.


class Rollout(_Masked):
    """One sample for each prompt; TRL has already repeated the prompts."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[float]]  # After the temperature alone, as the trainer computes its own.


class Agreement(NamedTuple):
    """The mean absolute difference between two sets of log-probabilities, and their Pearson correlation."""

    mean_gap: float
    pearson: float


def agreement(model: Any, rollout: Rollout, temperature: float = 1.0) -> Agreement:
    """Compares a rollout's log-probabilities with those of `model`, before the optimiser changes it."""
    engine, trainer = np.concatenate(rollout["logprobs"]), np.concatenate(score(model, rollout, temperature))
    if (mask := rollout.get("env_mask")) is not None:
        sampled = np.concatenate(mask) == 1
        engine, trainer = engine[sampled], trainer[sampled]
    return Agreement(float(np.abs(engine - trainer).mean()), float(np.corrcoef(engine, trainer)[0, 1]))


def score(
    model: Any, rollout: Rollout, temperature: float = 1.0, masks: list[list[list[int]]] | None = None
) -> list[list[float]]:
    """The log-probabilities that a transformers model gives to a rollout's completions, in one batch.

    With `masks`, each is normalised over the tokens of its sampling mask.
    """
    pairs = list(zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True))
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + c) for p, c in pairs], batch_first=True).to(model.device)
    skipped = min(len(prompt) for prompt, _ in pairs) - 1  # Positions that predict no completion token.
    training = model.training
    model.eval()
    try:
        with torch.no_grad():
            # The batch is padded on the right, so it needs no attention mask.
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=ids.shape[1] - skipped).logits
    finally:
        model.train(training)
    logprobs = []
    for i, (rows, (prompt, completion)) in enumerate(zip(logits, pairs, strict=True)):
        scaled = rows[len(prompt) - 1 - ids.shape[1] :][: len(completion)].float() / temperature
        if masks is None:
            totals = scaled.logsumexp(-1)
        else:
            totals = torch.stack([row[kept].logsumexp(0) for row, kept in zip(scaled, masks[i], strict=False)])
        logprobs.append((scaled[range(len(completion)), completion] - totals).tolist())
    return logprobs


def first_gaps(model: Any, samples: list[Sample], temperature: float, *, masked: bool) -> npt.NDArray[np.float64]:
    """The absolute gaps at the beginnings of the first samples, as many as fit in one small batch.

    It makes one forward pass even without samples, since that of a sharded model is collective.
    """
    if not samples:
        score(model, Rollout(prompt_ids=[[0]], completion_ids=[[0]], logprobs=[]))
        return np.zeros(0)
    longest = np.maximum.accumulate([len(s.prompt_token_ids) + len(s.token_ids[:_CHECKED_COMPLETION]) for s in samples])
    first = samples[: max(1, int((longest * np.arange(1, len(longest) + 1) <= _CHECKED_BATCH).sum()))]
    part = Rollout(
        prompt_ids=[sample.prompt_token_ids for sample in first],
        completion_ids=[sample.token_ids[:_CHECKED_COMPLETION] for sample in first],
        logprobs=[sample.logprobs[:_CHECKED_COMPLETION] for sample in first],
    )
    masks = [sampling_mask(sample) for sample in first] if masked else None
    engine, trainer = np.concatenate(part["logprobs"]), np.concatenate(score(model, part, temperature, masks))
    return np.asarray(np.abs(engine - trainer), np.float64)


def rounding_gap(engine_format: str, model: Any, args: Any, temperature: float) -> float:
    """The mean gap that the coarser of the engine's and the trainer's number formats can explain."""
    return max(_MAX_GAPS[engine_format], _MAX_GAPS[_weight_format(model, args)]) / min(temperature, 1)


def _weight_format(model: Any, args: Any) -> str:
    """The coarsest format that the trainer computes with, as a key of `_MAX_GAPS`."""
    if any(type(module).__module__.startswith("bitsandbytes.") for module in model.modules()):
        return "bitsandbytes"
    halves = args.bf16 or args.fp16 or any(parameter.element_size() < 4 for parameter in model.parameters())
    return "bfloat16" if halves else "float32"
