"""Rollouts for TRL's `GRPOTrainer`: give it `moiety.trl.rollout_func(client)` as `rollout_func` and in `callbacks`."""

import random
from typing import Any, NamedTuple, TypedDict, cast

import grpc
import numpy as np
import torch
import transformers

from moiety.client import Client
from moiety.errors import Error
from moiety.push import PushReport
from moiety.push.group import Group
from moiety.push.peft_model import active_adapters, without_wrappers

# The mean gap in log-probability that each number format can explain, at a temperature of 1.
_MAX_GAPS = {"float32": 0.01, "bfloat16": 0.1, "fp8": 0.3, "mxfp4": 0.75, "bitsandbytes": 0.75}
# The agreement check scores this many tokens of a completion, in a padded batch of this many tokens.
_CHECKED_COMPLETION, _CHECKED_BATCH = 256, 2048


class Rollout(TypedDict):
    """One sample for each prompt; TRL has already repeated the prompts."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[float]]  # After the temperature alone, as the trainer computes its own.


class Agreement(NamedTuple):
    """The mean absolute difference between two sets of log-probabilities, and their Pearson correlation."""

    mean_gap: float
    pearson: float


def rollout_func(
    client: Client, *, adapter: str = "policy", max_gap: float | None = None, allow_mismatch: bool = False
) -> "Rollouts":
    """Samples from `client`, first pushing the trainer's weights if they may have changed.

    A PEFT model is pushed as `adapter`, and any other as the base weights. The version is the trainer's step.
    List the result in the trainer's `callbacks` too, so that even a `train()` without a rollout pushes its weights.

    Args:
        max_gap: After each push, training stops if the mean gap between the engine's log-probabilities and the
            trainer's is clearly above this. The default follows from the coarser of their number formats.
        allow_mismatch: The engine is meant to differ from the trainer, so compare neither base weights nor configs,
            and log-probabilities only if `max_gap` is given.
    """
    return Rollouts(client, adapter, max_gap, allow_mismatch)


def agreement(model: Any, rollout: Rollout, temperature: float = 1.0) -> Agreement:
    """Compares a rollout's log-probabilities with those of `model`, before the optimiser changes it."""
    engine, trainer = np.concatenate(rollout["logprobs"]), np.concatenate(score(model, rollout, temperature))
    return Agreement(float(np.abs(engine - trainer).mean()), float(np.corrcoef(engine, trainer)[0, 1]))


def score(model: Any, rollout: Rollout, temperature: float = 1.0) -> list[list[float]]:
    """The log-probabilities that a transformers model gives to a rollout's completions, in one batch."""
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
    for rows, (prompt, completion) in zip(logits, pairs, strict=True):
        scores = (rows[len(prompt) - 1 - ids.shape[1] :][: len(completion)].float() / temperature).log_softmax(-1)
        logprobs.append(scores[range(len(completion)), completion].tolist())
    return logprobs


class Rollouts(transformers.TrainerCallback):  # type: ignore[misc]
    """What `rollout_func` returns. It is also a callback of the trainer, which pushes the final weights."""

    def __init__(self, client: Client, adapter: str, max_gap: float | None, allow_mismatch: bool) -> None:
        self._client = client
        self._adapter = adapter
        self._max_gap = max_gap
        self._allow_mismatch = allow_mismatch
        self._trainer: Any = None
        self._state: Any = None  # The trainer makes a new one at each train(), with weights that may differ.
        self._weights_key: tuple[int, int | None] | None = None
        self._base_commit_id = 0  # Of the engine's base weights at the last push.
        self._seeds = random.Random()

    def __call__(self, prompts: list[Any], trainer: Any) -> Rollout:
        if hasattr(trainer, "callback_handler") and self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        fields, key = _fields(trainer), _weights_key(trainer)
        changed = trainer.state is not self._state or key != self._weights_key
        if changed:
            _check_supported(trainer)
            self._push(_model(trainer), trainer.state.global_step, _process_group(trainer))
            self._seeds.seed(f"{trainer.args.seed} {trainer.accelerator.process_index} {trainer.state.global_step}")

        # An error on one process is raised on all, or the others would wait for it in their next collective.
        ranks = Group(_process_group(trainer))
        rollout = cast(Rollout, ranks.attempt(lambda: self._sample(prompts, trainer, fields)))
        ranks.gather(None)
        if changed and prompts and (self._max_gap is not None or not self._allow_mismatch):
            self._check_agreement(trainer, rollout, fields["temperature"], ranks)
        self._trainer, self._state, self._weights_key = trainer, trainer.state, key
        return rollout

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        """The last optimiser step, and `load_best_model_at_end`, come after the last rollout."""
        if self._trainer is not None and state is self._trainer.state:
            self._push(_model(self._trainer), state.global_step, _process_group(self._trainer))
        else:  # No rollout has shown us this trainer, as when it resumes from its last step.
            _check_zero_stage(getattr(args, "deepspeed_plugin", None))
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

    def _sample(self, prompts: list[Any], trainer: Any, fields: dict[str, Any]) -> Rollout:
        """The client itself refuses a sample from another run's push under this step's version."""
        step, adapter = trainer.state.global_step, self._adapter_name(_model(trainer))
        seeds = [self._seeds.getrandbits(63) for _ in prompts]
        samples = self._client.generate(_tokenize(prompts, trainer), adapter=adapter, seed=seeds, **fields)
        for sample in samples:
            versions = {span.adapter if adapter else span.base for span in sample.versions}
            other_base = adapter and any(span.base_commit_id != self._base_commit_id for span in sample.versions)
            if versions != {step} or (other_base and not self._allow_mismatch) or sample.finish_reason == "abort":
                message = f"a rollout of step {step} was aborted or came from other weights; is the engine shared?"
                raise Error(message, grpc.StatusCode.ABORTED)
        return Rollout(
            prompt_ids=[sample.prompt_token_ids for sample in samples],
            completion_ids=[sample.token_ids for sample in samples],
            logprobs=[sample.logprobs for sample in samples],
        )

    def _check_agreement(self, trainer: Any, rollout: Rollout, temperature: float, ranks: Group) -> None:
        """Finds what weights and configs do not show, such as a patched layer. It takes one forward pass."""
        model, part = _model(trainer), _first_part(rollout)
        own = np.abs(np.concatenate(part["logprobs"]) - np.concatenate(score(model, part, temperature)))
        gaps, limit = np.concatenate(ranks.gather(own)), self._max_gap
        if limit is None:
            formats = self._client.connection.instance().weight_format, _weight_format(model, trainer.args)
            limit = max(_MAX_GAPS[name] for name in formats) / min(temperature, 1)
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


def _process_group(trainer: Any) -> Any:
    return torch.distributed.group.WORLD if trainer.accelerator.num_processes > 1 else None


def _weights_key(trainer: Any) -> tuple[int, int | None]:
    """A value that changes, on all processes together, whenever the trainer's weights may have.

    Outside training they can change without a step, as by `load_adapter`. There the key changes with each
    `evaluate()`, since that ends with an entry in the log.
    """
    training = getattr(trainer, "is_in_train", True)
    return trainer.state.global_step, None if training else len(trainer.state.log_history)


def _weight_format(model: Any, args: Any) -> str:
    """The coarsest format that the trainer computes with, as a key of `_MAX_GAPS`."""
    if any(type(module).__module__.startswith("bitsandbytes.") for module in model.modules()):
        return "bitsandbytes"
    halves = args.bf16 or args.fp16 or any(parameter.element_size() < 4 for parameter in model.parameters())
    return "bfloat16" if halves else "float32"


def _first_part(rollout: Rollout) -> Rollout:
    """The beginnings of the first samples, as many as fit in one small batch."""
    longest = np.maximum.accumulate(
        [
            len(p) + len(c[:_CHECKED_COMPLETION])
            for p, c in zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True)
        ]
    )
    count = max(1, int((longest * np.arange(1, len(longest) + 1) <= _CHECKED_BATCH).sum()))
    return Rollout(
        prompt_ids=rollout["prompt_ids"][:count],
        completion_ids=[ids[:_CHECKED_COMPLETION] for ids in rollout["completion_ids"][:count]],
        logprobs=[values[:_CHECKED_COMPLETION] for values in rollout["logprobs"][:count]],
    )


def _check_zero_stage(deepspeed: Any) -> None:
    if deepspeed is not None and deepspeed.zero_stage == 3:
        raise Error("under DeepSpeed ZeRO-3 the model's parameters are empty and cannot be pushed; use FSDP2 or ZeRO-2")


def _check_supported(trainer: Any) -> None:
    _check_zero_stage(getattr(trainer.accelerator.state, "deepspeed_plugin", None))
    if getattr(trainer, "tools", None):
        raise Error("TRL generates the turns after a tool call itself; write your own rollout_func to use tools")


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


def _fields(trainer: Any) -> dict[str, Any]:
    """The request fields that stand for the trainer's sampling settings."""
    args = trainer.args
    fields = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "logprobs_mode": "temperature_logprobs",
        # Stop only at the trainer's end tokens, since it counts any other ending as a truncation.
        "ignore_eos": True,
        "stop_token_ids": getattr(trainer, "eos_token_ids", None) or [trainer.processing_class.eos_token_id],
    }
    extra = args.generation_kwargs or {}
    if fixed := extra.keys() & {"adapter", "logprobs_mode", "n", "seed"}:
        raise Error(f"generation_kwargs cannot set {fixed.pop()!r}, which comes from the trainer")
    return fields | extra
