"""TRL's GRPOTrainer, unmodified, on the bundled model."""

import itertools
import json
import statistics
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers

import moiety.trl
from moiety import bundled
from rig.cache import ROOT
from rig.engine import serve
from rig.models import load_model
from rig.quantised import quantised_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def test_the_example_learns_and_agrees_at_every_step(device, tmp_path, show):
    command = [sys.executable, ROOT / "examples" / "grpo.py", "--output", tmp_path, "--device", device, "--steps", "12"]
    subprocess.run(command, check=True, timeout=600)
    history = json.loads((tmp_path / "history.json").read_text())

    first, last = (statistics.mean(step["reward"] for step in part) for part in (history[:2], history[-2:]))
    gap, pearson = max(step["mean_gap"] for step in history), min(step["pearson"] for step in history)
    show(f"reward {first:.2f} to {last:.2f}; largest mean gap {gap:.1e}; least Pearson correlation {pearson:.6f}")
    assert last > first + 0.3
    assert all(step["mean_gap"] < (1e-3 if device == "cpu" else 2 * step["bfloat16_gap"]) for step in history), history
    assert (tmp_path / "grpo.png").stat().st_size > 0


def test_base_weights_are_pushed_once_a_step_and_chats_are_templated(tmp_path):
    model, tokenizer = load_model(bundled.MODEL), transformers.AutoTokenizer.from_pretrained(bundled.MODEL)
    trainer = SimpleNamespace(
        model=model,
        processing_class=tokenizer,
        args=trl.GRPOConfig(tmp_path, temperature=1.5, top_k=4, max_completion_length=12, use_cpu=True, bf16=False),
        state=SimpleNamespace(global_step=5),
        accelerator=SimpleNamespace(unwrap_model=lambda m: m, num_processes=1, process_index=0, state=None),
    )
    chats = [[{"role": "user", "content": "Sort two one six."}]] * 16
    with serve(bundled.MODEL) as engine:
        rollouts = moiety.trl.rollout_func(engine)
        first, push = rollouts(chats, trainer), engine.last_push
        assert first["prompt_ids"] == [tokenizer.encode("Sort two one six.")] * 16
        assert len(set(map(tuple, first["completion_ids"]))) > 1
        assert rollouts(chats, trainer) != first
        assert engine.last_push is push

        model.model.norm.weight.data *= 0.5
        assert moiety.trl.agreement(model, first, 1.5).mean_gap > 0.1
        trainer.state.global_step = 6
        assert moiety.trl.agreement(model, rollouts(chats, trainer), 1.5).mean_gap < 1e-3
        assert engine.status().base_version == 6

        engine.push_weights(bundled.MODEL, version=0)
        with pytest.raises(moiety.Error, match="other weights"):
            rollouts(chats, trainer)


def test_evaluation_after_training_uses_the_weights_that_were_loaded(tmp_path):
    gaps, ticks = [], itertools.count()

    def checked(prompts, trainer):
        rollout = rollouts(prompts, trainer)
        gaps.append(moiety.trl.agreement(trainer.model, rollout).mean_gap)
        return rollout

    def reward(completions, **_):
        return [-next(ticks) for _ in completions]  # So the first checkpoint is the best.

    fields = dict(max_steps=2, per_device_train_batch_size=4, per_device_eval_batch_size=4, num_generations=4)
    fields |= dict(max_completion_length=8, temperature=1.0, learning_rate=2e-2, use_cpu=True, bf16=False)
    fields |= dict(eval_strategy="steps", eval_steps=1, save_steps=1, report_to="none", disable_tqdm=True)
    fields |= dict(load_best_model_at_end=True, metric_for_best_model="reward")
    data = datasets.Dataset.from_list([{"prompt": "Sort two one six. Count"}])
    with serve(bundled.MODEL) as engine:
        rollouts = moiety.trl.rollout_func(engine)
        trainer = trl.GRPOTrainer(
            model=load_model(bundled.MODEL),
            processing_class=transformers.AutoTokenizer.from_pretrained(bundled.MODEL),
            train_dataset=data,
            eval_dataset=data,
            peft_config=peft.LoraConfig(lora_alpha=64, target_modules=["o_proj"]),
            reward_funcs=reward,
            rollout_func=checked,
            args=trl.GRPOConfig(str(tmp_path), **fields),
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint.endswith("-1")
        trainer.evaluate()
        trainer.model.load_adapter(tmp_path / "checkpoint-2", "default")
        trainer.evaluate()
    assert len(gaps) == 6 and max(gaps) < 1e-5, gaps


PROMPTS = ["Sort two one six. Count", "Reverse cat dog owl. Sort", "What is two plus one? Reverse", "Count"]


def grpo(folder, rollouts, model=None, *, lora=True, steps=2, callbacks=None, **fields):
    """A trainer whose rewards are arbitrary, so that every step changes its weights."""
    ticks = itertools.count()
    settings = dict(max_steps=steps, per_device_train_batch_size=32, num_generations=8, max_completion_length=12)
    settings |= dict(learning_rate=2e-2 if lora else 1e-3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    settings |= dict(save_strategy="no", report_to="none", disable_tqdm=True)
    return trl.GRPOTrainer(
        model=model or load_model(bundled.MODEL),
        processing_class=transformers.AutoTokenizer.from_pretrained(bundled.MODEL),
        train_dataset=datasets.Dataset.from_list([{"prompt": prompt} for prompt in PROMPTS]),
        peft_config=peft.LoraConfig(lora_alpha=64, target_modules=["o_proj"]) if lora else None,
        reward_funcs=lambda completions, **_: [float(next(ticks) % 3) for _ in completions],
        rollout_func=rollouts,
        callbacks=callbacks,
        args=trl.GRPOConfig(str(folder), **settings | fields),
    )


@pytest.mark.parametrize("lora", [True, False])
def test_the_engine_has_the_final_weights_after_training(lora, tmp_path):
    with serve(bundled.MODEL) as engine:
        trainer = grpo(tmp_path, moiety.trl.rollout_func(engine), lora=lora)
        trainer.train()
        assert_serves_step_two(engine, trainer, lora)


@pytest.mark.parametrize("lora", [True, False])
def test_the_engine_has_the_final_weights_after_a_resumed_run_without_a_rollout(lora, tmp_path):
    with serve(bundled.MODEL) as engine:
        first = grpo(tmp_path, moiety.trl.rollout_func(engine), lora=lora, save_strategy="steps", save_steps=2)
        first.train()
        rollouts = moiety.trl.rollout_func(engine)
        for trainer in (first, grpo(tmp_path, rollouts, lora=lora, callbacks=[rollouts])):
            if lora:
                engine.unload_adapter("policy")
            else:
                engine.push_weights(bundled.MODEL, version=0)
            generated = engine.status().generated_tokens
            trainer.train(resume_from_checkpoint=True)
            assert engine.status().generated_tokens == generated
            assert_serves_step_two(engine, trainer, lora)


def assert_serves_step_two(engine, trainer, lora):
    samples = engine.generate(PROMPTS, adapter="policy" if lora else None, max_tokens=12, seed=0)
    assert {span.adapter if lora else span.base for sample in samples for span in sample.versions} == {2}
    columns = zip(*((sample.prompt_token_ids, sample.token_ids, sample.logprobs) for sample in samples), strict=True)
    rollout = dict(zip(("prompt_ids", "completion_ids", "logprobs"), columns, strict=True))
    assert moiety.trl.agreement(trainer.model, rollout).mean_gap < 1e-4


def test_training_stops_on_another_base_unless_that_is_on_purpose(tmp_path):
    with serve(bundled.MODEL, "single", "--load-format", "dummy") as engine:
        with pytest.raises(moiety.Error, match="base weights are not the engine's"):
            grpo(tmp_path, moiety.trl.rollout_func(engine)).train()
        assert engine.status().generated_tokens == 0
        assert grpo(tmp_path, moiety.trl.rollout_func(engine, allow_mismatch=True), steps=1).train().global_step == 1
        with pytest.raises(moiety.Error, match="log-probabilities are"):
            grpo(tmp_path, moiety.trl.rollout_func(engine, allow_mismatch=True, max_gap=0.5)).train()


@pytest.mark.parametrize("intrusion", ["adapter", "base"])
def test_training_stops_if_another_run_pushes_under_the_same_version(intrusion, tmp_path):
    with serve(bundled.MODEL) as engine, moiety.Client(engine.address) as other:
        generate = engine.generate

        def overtaken(*prompts, **fields):
            if intrusion == "adapter":
                other.push_adapter("policy", bundled.SHOUT_ADAPTER, version=0)
            else:
                other.push_weights({"model.norm.weight": norm * 1.001}, partial=True, version=0)
            return generate(*prompts, **fields)

        norm = load_model(bundled.MODEL).model.norm.weight.detach()
        with mock.patch.object(engine, "generate", overtaken), pytest.raises(moiety.Error, match="other weights"):
            grpo(tmp_path, moiety.trl.rollout_func(engine)).train()


def test_training_stops_if_the_model_computes_otherwise_than_its_weights_and_config_say(tmp_path):
    model = load_model(bundled.MODEL)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 0.5)
    with serve(bundled.MODEL) as engine, pytest.raises(moiety.Error, match="at step 0 the engine's log-prob"):
        grpo(tmp_path, moiety.trl.rollout_func(engine), model).train()


@pytest.mark.parametrize("trainer", ["bf16", "nf4"])
def test_rounding_and_quantisation_pass_the_agreement_check(trainer, tmp_path):
    fields = {}
    if trainer == "nf4":
        pytest.importorskip("bitsandbytes")
        quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        fields = dict(quantization_config=quantisation, device_map="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=torch.bfloat16, **fields)
    with serve(quantised_model(bundled.MODEL).folder if trainer == "bf16" else bundled.MODEL) as engine:
        assert grpo(tmp_path, moiety.trl.rollout_func(engine), model).train().global_step == 2
