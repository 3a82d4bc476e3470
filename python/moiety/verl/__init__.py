"""Makes Moiety a rollout engine of verl, as `actor_rollout_ref.rollout.name=moiety`. See docs/verl.md.

`import verl` loads this module in every process, through the entry point `verl.plugins`. verl hides an entry point's
errors, so the classes themselves are imported only when a run asks for them.
"""

from typing import Any

from verl.workers.config import DistillationTeacherModelConfig
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from moiety.errors import Error
from moiety.request_schema import MAX_ALTERNATIVES

NAME = "moiety"

_validate_top_k = DistillationTeacherModelConfig._validate_topk_logprobs


def _replica_class() -> type:
    from moiety.verl.replica import Replica

    return Replica


def _admit_top_k_teacher(teacher: Any, use_topk: bool, topk: int | None) -> None:
    """verl refuses top-k distillation for every engine that it does not know by name."""
    if teacher.inference.name != NAME or topk is None:
        _validate_top_k(teacher, use_topk, topk)
    elif use_topk and topk > MAX_ALTERNATIVES:
        advice = f"use at most {MAX_ALTERNATIVES}"
        raise Error(f"a teacher named {NAME} cannot honour distillation_loss.topk={topk} ({advice})")


RolloutReplicaRegistry.register(NAME, _replica_class)
_ROLLOUT_REGISTRY[NAME, "async"] = "moiety.verl.sender.WeightSender"
DistillationTeacherModelConfig._validate_topk_logprobs = _admit_top_k_teacher
