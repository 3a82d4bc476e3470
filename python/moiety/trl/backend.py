"""Puts an engine where TRL's trainers keep vLLM. All use of TRL's private names is in this file."""

import contextlib
import math
from typing import Any, TypeVar

import torch

from moiety.client import Client
from moiety.errors import Error
from moiety.pool import Pool
from moiety.sampling_mask import sampling_mask
from moiety.trainer.group import Group
from moiety.trl.policy import Policy, process_group
from moiety.trl.settings import end_tokens, mask_fields, request_fields

_Trainer = TypeVar("_Trainer")

_TRL_RELEASE = "1.20"


def attach(
    trainer: _Trainer,
    engine: Client | Pool,
    *,
    adapter: str = "policy",
    max_gap: float | None = None,
    allow_mismatch: bool = False,
) -> _Trainer:
    """Makes a `GRPOTrainer` or `RLOOTrainer` sample from `engine` as it would from vLLM, and returns the trainer.

    Build the trainer without `use_vllm`, and call this on each of its processes. Its weights are pushed whenever they
    may have changed, with its step as their version.

    Args:
        adapter: The name under which a PEFT model is pushed. Any other model is pushed as the base weights.
        max_gap: After each push, training stops if the mean gap between the engine's log-probabilities and the
            trainer's is clearly above this. The default follows from the coarser of their number formats.
        allow_mismatch: The engine is meant to differ from the trainer, so compare neither base weights nor configs,
            and log-probabilities only if `max_gap` is given.
    """
    _check_trainer(trainer)
    if not isinstance(engine, Client | Pool):
        raise Error(f"engine must be a moiety.Client or a moiety.Pool, not {type(engine).__name__}")
    _check_settings(trainer, engine)
    _Backend(engine, adapter, max_gap, allow_mismatch).install(trainer)
    return trainer


class _Backend(Policy):
    """Has the methods of TRL's `VLLMGeneration` that a trainer calls after it is built."""

    def install(self, trainer: Any) -> None:
        self._trainer = trainer
        self._vocabulary = self._client.status().vocab_size
        mask_fields(trainer, self._vocabulary, warn=True)
        self._skipped: list[int] | None = None  # The batch's rows without a sample; None before its first turn.
        trainer.remove_callback(_Backend)  # That of an earlier `attach`.
        trainer.add_callback(self)
        trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, self, -1
        # In this mode all processes take every turn of a tool loop together, so that they can agree on errors.
        trainer.vllm_mode = "server"
        trainer._generate_and_score_completions = self._roll_out

    def sync_weights(self) -> None:
        self.update(self._trainer)

    def generate(
        self, prompts: list[list[int]], images: list[Any] | None, num_generations: int, profiler: Any = None
    ) -> tuple[list[list[int]], list[list[int]], list[list[list[float]]], None, list[list[list[int]]] | None]:
        """One turn. TRL has already repeated each prompt `num_generations` times."""

        def text_prompts() -> list[list[int]]:
            if any(images or ()):
                raise Error("a prompt or a tool's result holds an image, but the engine takes only text")
            return prompts

        for_masks = mask_fields(self._trainer, self._vocabulary)
        with profiler or contextlib.nullcontext():
            samples = self.sample(self._trainer, text_prompts, **for_masks)
        tokens, logprobs = [sample.token_ids for sample in samples], [sample.logprobs for sample in samples]
        masks = [sampling_mask(sample) for sample in samples] if for_masks else None
        if self._skipped is None:  # TRL needs a token in the first turn, so an end token stands in for no sample.
            self._skipped = [row for row, ids in enumerate(tokens) if not ids]
            for row in self._skipped:
                tokens[row], logprobs[row] = end_tokens(self._trainer)[:1], [math.nan]
                if masks:
                    masks[row] = [tokens[row]]
        return prompts, tokens, [[[value] for value in row] for row in logprobs], None, masks

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        self._wake_up()
        super().on_train_end(*arguments, **keywords)

    def _roll_out(self, inputs: Any) -> Any:
        """Runs TRL's generation and scoring of one batch, with all its turns."""
        trainer = self._trainer
        self._wake_up()
        self._skipped = None
        batch = type(trainer)._generate_and_score_completions(trainer, inputs)
        # RLOO's old_logps are sums under the mask. Left as they were, its ratio could overflow.
        for name in batch.keys() & {"completion_mask", "advantages", "old_logps"}:
            batch[name][self._skipped or []] = 0
        if trainer.args.vllm_enable_sleep_mode and trainer.is_in_train:
            Group(process_group(trainer)).lead(self._client.sleep)
        return batch

    def _wake_up(self) -> None:
        if self._trainer.args.vllm_enable_sleep_mode:
            ranks = Group(process_group(self._trainer))
            ranks.gather(ranks.attempt(torch.cuda.empty_cache))
            ranks.lead(self._client.wake_up)


def _check_trainer(trainer: Any) -> None:
    import trl

    if not trl.__version__.startswith(f"{_TRL_RELEASE}."):
        raise Error(
            f"attach relies on private names of TRL {_TRL_RELEASE}, but TRL {trl.__version__} is installed; install "
            f"'trl=={_TRL_RELEASE}.*', or use moiety.trl.rollout_func, which needs only TRL's public hook"
        )
    if not isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer):
        raise Error(f"attach takes a GRPOTrainer or an RLOOTrainer, not {type(trainer).__name__}")
    if trainer.args.use_vllm:
        raise Error("the trainer already samples from vLLM; build it without use_vllm=True")
    if getattr(trainer, "rollout_func", None) is not None:
        raise Error("the trainer's rollout_func would sample in place of the engine; build it without one")


def _check_settings(trainer: Any, engine: Client | Pool) -> None:
    args = trainer.args
    engine.generate([], **request_fields(trainer))  # Checks the fields' names and types, and sends nothing.
    if args.vllm_structured_outputs_regex is not None:
        raise Error("vllm_structured_outputs_regex is set, but the engine has no structured outputs")
    if args.vllm_max_model_length not in (None, context := engine.status().max_model_len):
        raise Error(
            f"vllm_max_model_length is {args.vllm_max_model_length}, but the engine's context is {context}; leave it "
            "out, or start the engine with that --max-model-len"
        )
    # TRL makes this check only under use_vllm.
    vespo = getattr(args, "loss_type", None) == "vespo" and args.vllm_importance_sampling_correction
    if vespo and not args.vllm_importance_sampling_mode.startswith("token_"):
        raise Error("the VESPO loss needs a vllm_importance_sampling_mode of 'token_truncate' or 'token_mask'")
