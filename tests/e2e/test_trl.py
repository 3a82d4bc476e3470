"""TRL's GRPOTrainer, unmodified, on the bundled model."""

import itertools
import json
import statistics
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import transformers

import moiety.trl
from moiety import bundled
from rig.cache import ROOT
from rig.engine import serve
from rig.models import load_model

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
