"""Rollouts for TRL's `GRPOTrainer`: pass `rollout_func=moiety.trl.rollout_func(client)`."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import grpc
import numpy as np
import torch

from moiety.client import Client
from moiety.errors import Error
from moiety.push.peft_model import active_adapters, trained_base_weight


class Rollout(TypedDict):
    """One sample for each prompt; TRL has already repeated the prompts."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[float]]  # After the temperature alone, as the trainer computes its own.


class Agreement(NamedTuple):
    mean_gap: float
    pearson: float


def rollout_func(client: Client, *, adapter: str = "policy") -> Callable[[list[Any], Any], Rollout]:
    """Samples from `client`, first pushing the trainer's weights if they may have changed.

    A PEFT model is pushed as `adapter`, and any other as the base weights. The version is the trainer's step.
    """
    return _Rollouts(client, adapter)


def agreement(model: Any, rollout: Rollout, temperature: float = 1.0) -> Agreement:
    """Compares a rollout's log-probabilities with those of `model`, before the optimiser changes it."""
    engine, trainer = np.concatenate(rollout["logprobs"]), np.concatenate(score(model, rollout, temperature))
    return Agreement(float(np.abs(engine - trainer).mean()), float(np.corrcoef(engine, trainer)[0, 1]))


def score(model: Any, rollout: Rollout, temperature: float = 1.0) -> list[list[float]]:
    """The log-probabilities that a transformers model gives to a rollout's completions, in one batch."""
    pairs = list(zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True))
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + c) for p, c in pairs], batch_first=True).to(model.device)
    training = model.training
    model.eval()
    try:
        with torch.no_grad():
            logits = model(input_ids=ids, use_cache=False).logits  # Padded on the right, so it needs no mask.
    finally:
        model.train(training)
    logprobs = []
    for rows, (prompt, completion) in zip(logits, pairs, strict=True):
        scores = (rows[len(prompt) - 1 :][: len(completion)].float() / temperature).log_softmax(-1)
        logprobs.append(scores[range(len(completion)), completion].tolist())
    return logprobs


class _Rollouts:
    def __init__(self, client: Client, adapter: str) -> None:
        self._client = client
        self._adapter = adapter
        self._state: Any = None  # The trainer makes a new one at each train(), with weights that may differ.
        self._moment: tuple[int, int | None] | None = None
        self._seeds = random.Random()

    def __call__(self, prompts: list[Any], trainer: Any) -> Rollout:
        # Only FSDP1's wrapper can gather its flat parameters.
        sharded = getattr(trainer, "is_fsdp_enabled", False)
        model = trainer.model if sharded else trainer.accelerator.unwrap_model(trainer.model)
        adapter = self._adapter if getattr(model, "peft_config", None) else None
        step, _ = moment = _moment(trainer)
        if trainer.state is not self._state or moment != self._moment:
            _check_supported(trainer)
            self._push(model, adapter, step, trainer.accelerator.num_processes)
            self._state, self._moment = trainer.state, moment
            self._seeds.seed(f"{trainer.args.seed} {trainer.accelerator.process_index} {step}")

        seeds = [self._seeds.getrandbits(63) for _ in prompts]
        samples = self._client.generate(_tokenize(prompts, trainer), adapter=adapter, seed=seeds, **_fields(trainer))
        for sample in samples:
            versions = {span.adapter if adapter else span.base for span in sample.versions}
            if versions != {step} or sample.finish_reason == "abort":
                message = f"a rollout of step {step} was aborted or came from other weights; is the engine shared?"
                raise Error(message, grpc.StatusCode.ABORTED)
        return Rollout(
            prompt_ids=[sample.prompt_token_ids for sample in samples],
            completion_ids=[sample.token_ids for sample in samples],
            logprobs=[sample.logprobs for sample in samples],
        )

    def _push(self, model: Any, adapter: str | None, step: int, processes: int) -> None:
        group = torch.distributed.group.WORLD if processes > 1 else None
        if adapter is None:
            self._client.push_weights(model, version=step, group=group)
        elif len(active := active_adapters(model)) == 1:
            _check_frozen_base(model)
            self._client.push_adapter(adapter, model, None, active[0], version=step, group=group)
        else:
            raise Error(f"a request takes one adapter, but the model has {active} active")


def _moment(trainer: Any) -> tuple[int, int | None]:
    """Changes when the weights may have, on all processes together.

    Outside training they change without a step, as by `load_best_model_at_end`. There each `evaluate()` counts, since
    it ends with an entry in the log.
    """
    training = getattr(trainer, "is_in_train", True)
    return trainer.state.global_step, None if training else len(trainer.state.log_history)


def _check_frozen_base(model: Any) -> None:
    if name := trained_base_weight(model):
        raise Error(f"{name} is trained but is no part of the adapter; freeze it, or list it in modules_to_save")


def _check_supported(trainer: Any) -> None:
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if deepspeed is not None and deepspeed.zero_stage == 3:
        raise Error("under DeepSpeed ZeRO-3 the model's parameters are empty and cannot be pushed; use FSDP2 or ZeRO-2")
    if getattr(trainer, "tools", None):
        raise Error("TRL generates the turns after a tool call itself; write your own rollout_func to use tools")


def _tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """With the trainer's tokenizer and template, so that the engine sees the ids that are trained on."""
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
    args = trainer.args
    fields = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "logprobs_mode": "temperature_logprobs",
        # Stop where the trainer does, which takes any other ending for a truncation.
        "ignore_eos": True,
        "stop_token_ids": getattr(trainer, "eos_token_ids", None) or [trainer.processing_class.eos_token_id],
    }
    extra = args.generation_kwargs or {}
    if fixed := extra.keys() & {"adapter", "n", "seed"}:
        raise Error(f"generation_kwargs cannot set {fixed.pop()!r}, which comes from the trainer")
    return fields | extra
