"""Rollouts through TRL's public hook: `GRPOTrainer(rollout_func=...)`."""

import math
from typing import Any

from moiety.client import Client
from moiety.errors import Error
from moiety.pool import Pool
from moiety.trl.logprobs import Rollout
from moiety.trl.policy import Policy
from moiety.trl.settings import end_tokens


def rollout_func(
    client: Client | Pool, *, adapter: str = "policy", max_gap: float | None = None, allow_mismatch: bool = False
) -> "Rollouts":
    """Samples from `client`, first pushing the trainer's weights if they may have changed.

    List the result in the trainer's `callbacks` too, so that even a `train()` without a rollout pushes its weights.
    The keywords are those of `attach`.
    """
    return Rollouts(client, adapter, max_gap, allow_mismatch)


class Rollouts(Policy):
    """What `rollout_func` returns. It is also a callback of the trainer, which pushes the final weights."""

    def __call__(self, prompts: list[Any], trainer: Any) -> Rollout:
        if getattr(trainer, "tools", None):
            raise Error("TRL bypasses rollout_func after a tool call; use moiety.trl.attach(trainer, engine) instead")
        if hasattr(trainer, "callback_handler") and self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        samples = self.sample(trainer, lambda: _tokenize(prompts, trainer))
        # TRL needs a token even where the prompt left no room for one.
        rollout = Rollout(
            prompt_ids=[sample.prompt_token_ids for sample in samples],
            completion_ids=[sample.token_ids or end_tokens(trainer)[:1] for sample in samples],
            logprobs=[sample.logprobs or [math.nan] for sample in samples],
        )
        if not all(sample.token_ids for sample in samples):
            rollout["env_mask"] = [[1] * len(sample.token_ids) or [0] for sample in samples]
        return rollout


def _tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """Uses the trainer's tokenizer and template, so that the engine sees the ids that are trained on."""
    tokenizer = trainer.processing_class
    if isinstance(prompts[0], str):
        return list(tokenizer(text=prompts)["input_ids"])
    encoded = tokenizer.apply_chat_template(
        prompts,
        chat_template=getattr(trainer, "chat_template", None),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        **(trainer.args.chat_template_kwargs or {}),
    )
    return list(encoded["input_ids"])
