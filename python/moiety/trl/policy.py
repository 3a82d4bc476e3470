"""Keeps an engine at a TRL trainer's weights, samples from it, and checks that the samples are the trainer's policy."""

import random
from collections.abc import Callable
from typing import Any, cast

import grpc
import numpy as np
import torch
import transformers

from moiety.client import Client
from moiety.errors import Error
from moiety.pool import Pool
from moiety.push import PushReport
from moiety.sample import Sample
from moiety.trainer.group import Group
from moiety.trainer.peft_model import active_adapters, without_wrappers
from moiety.trl.logprobs import first_gaps, rounding_gap
from moiety.trl.settings import request_fields


class Policy(transformers.TrainerCallback):  # type: ignore[misc]
    """All the trainer's processes make the same calls, and an error on one is raised on all.

    As a callback of the trainer, it pushes the final weights.
    """

    def __init__(self, client: Client | Pool, adapter: str, max_gap: float | None, allow_mismatch: bool) -> None:
        self._client = client
        self._adapter = adapter
        self._max_gap = max_gap
        self._allow_mismatch = allow_mismatch
        self._trainer: Any = None
        self._state: Any = None  # The trainer makes a new one at each train(), with weights that may differ.
        self._weights_key: tuple[int, int | None] | None = None
        self._base_commit_id = 0  # Of the engine's base weights at the last push.
        self._check_due = False  # No sample of the last push has passed the agreement check yet.
        self._seeds = random.Random()

    def update(self, trainer: Any) -> None:
        """Pushes the trainer's weights if they may have changed."""
        key = _weights_key(trainer)
        if trainer.state is self._state and key == self._weights_key:
            return
        _check_zero_stage(getattr(trainer.accelerator.state, "deepspeed_plugin", None))
        self._push(_model(trainer), trainer.state.global_step, process_group(trainer))
        self._seeds.seed(f"{trainer.args.seed} {trainer.accelerator.process_index} {trainer.state.global_step}")
        self._trainer, self._state, self._weights_key = trainer, trainer.state, key
        self._check_due = self._max_gap is not None or not self._allow_mismatch

    def sample(self, trainer: Any, prompts: Callable[[], list[list[int]]], **further_fields: Any) -> list[Sample]:
        """One sample of the trainer's current weights for each of this process's prompts.

        A prompt that leaves no room in the engine's context gets a sample without tokens.
        """
        fields, ranks = request_fields(trainer) | further_fields, Group(process_group(trainer))
        self.update(trainer)
        try:
            samples = ranks.attempt(lambda: self._generate(trainer, prompts(), fields)) or []
            generated = [sample for sample in samples if sample.token_ids]
            if any(ranks.gather(bool(generated))) and self._check_due:
                self._check_agreement(trainer, generated, fields, ranks)
                self._check_due = False
        except Exception:
            self._state = None  # What the engine holds is in doubt, so another attempt starts with a push.
            raise
        return samples

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        """The last optimiser step, and `load_best_model_at_end`, come after the last rollout."""
        _check_zero_stage(getattr(args, "deepspeed_plugin", None))
        if self._trainer is not None and state is self._trainer.state:
            self._push(_model(self._trainer), state.global_step, process_group(self._trainer))
        else:  # No rollout has shown us this trainer, as when it resumes from its last step.
            group = torch.distributed.group.WORLD if args.world_size > 1 else None
            self._push(without_wrappers(model), state.global_step, group)

    def _adapter_name(self, model: Any) -> str | None:
        return self._adapter if getattr(model, "peft_config", None) else None

    def _push(self, model: Any, step: int, group: Any) -> None:
        options: dict[str, Any] = {"version": step, "group": group}
        if self._adapter_name(model) is None:
            self._client.push_weights(model, allow_mismatch=self._allow_mismatch, **options)
        elif len(active := active_adapters(model)) == 1:
            self._client.push_adapter(
                self._adapter, model, None, active[0], allow_mismatch=self._allow_mismatch, **options
            )
        else:
            raise Error(f"a request takes one adapter, but the model has {active} active")
        self._base_commit_id = cast(PushReport, self._client.last_push).base_id

    def _generate(self, trainer: Any, prompts: list[list[int]], fields: dict[str, Any]) -> list[Sample]:
        """The client itself refuses a sample from another run's push under this step's version."""
        step, adapter = trainer.state.global_step, self._adapter_name(_model(trainer))
        seeds = [self._seeds.getrandbits(63) for _ in prompts]
        samples = self._client.generate(prompts, adapter=adapter, seed=seeds, **fields)
        spans = [span for sample in samples for span in sample.versions]
        other_version = any((span.adapter if adapter else span.base) != step for span in spans)
        other_base = (
            adapter and not self._allow_mismatch and any(s.base_commit_id != self._base_commit_id for s in spans)
        )
        if other_version or other_base or any(sample.finish_reason == "abort" for sample in samples):
            message = f"a rollout of step {step} was aborted or came from other weights; is the engine shared?"
            raise Error(message, grpc.StatusCode.ABORTED)
        return samples

    def _check_agreement(self, trainer: Any, samples: list[Sample], fields: dict[str, Any], ranks: Group) -> None:
        """Finds what weights and configs do not show, such as a patched layer. It takes one forward pass."""
        model, limit = _model(trainer), self._max_gap
        temperature = fields["temperature"] or 1.0  # At 0 the engine reports the model's own log-probabilities.
        masked = fields["logprobs_mode"] == "processed_logprobs"
        gaps = np.concatenate(ranks.gather(first_gaps(model, samples, temperature, masked=masked)))
        if limit is None:
            engine_format = ranks.lead(lambda: self._client.status().weight_format)
            limit = rounding_gap(engine_format, model, trainer.args, temperature)
        # Rounding can send a token to another expert and so open one large gap, which the standard error allows for.
        if not gaps.mean() - 3 * gaps.std() / len(gaps) ** 0.5 <= limit:
            raise Error(
                f"at step {trainer.state.global_step} the engine's log-probabilities are {gaps.mean():.3g} from the "
                f"trainer's on average, and rounding explains {limit:.3g}; look for a layer or a setting that was "
                "changed after the model was built, or set max_gap=",
                grpc.StatusCode.FAILED_PRECONDITION,
            )


def _model(trainer: Any) -> Any:
    """FSDP1's wrapper stays on, since only it can gather its flat parameters."""
    sharded = getattr(trainer, "is_fsdp_enabled", False)
    return trainer.model if sharded else trainer.accelerator.unwrap_model(trainer.model)


def process_group(trainer: Any) -> Any:
    return torch.distributed.group.WORLD if trainer.accelerator.num_processes > 1 else None


def _weights_key(trainer: Any) -> tuple[int, int | None]:
    """A value that changes, on all processes together, whenever the trainer's weights may have.

    Outside training they can change without a step, as by `load_adapter`. There the key changes with each
    `evaluate()`, since that ends with an entry in the log.
    """
    training = getattr(trainer, "is_in_train", True)
    return trainer.state.global_step, None if training else len(trainer.state.log_history)


def _check_zero_stage(deepspeed: Any) -> None:
    if deepspeed is not None and deepspeed.zero_stage == 3:
        raise Error("under DeepSpeed ZeRO-3 the model's parameters are empty and cannot be pushed; use FSDP2 or ZeRO-2")
