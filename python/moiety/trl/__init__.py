"""Lets TRL's `GRPOTrainer` and `RLOOTrainer` sample from an engine: `moiety.trl.attach(trainer, engine)`."""

from moiety.trl.backend import attach
from moiety.trl.hook import Rollouts, rollout_func
from moiety.trl.logprobs import Agreement, Rollout, agreement, score

__all__ = ["Agreement", "Rollout", "Rollouts", "agreement", "attach", "rollout_func", "score"]
