"""What `attach` and `rollout_func` share: pushes and policy checks. TRL is unmodified, and trains the bundled model."""

import copy
import itertools
import json
import math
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

import trl_tools  # noqa: E402
from trl_tools import CONTEXT, PROMPTS, assert_serves, build_trainer  # noqa: E402

server = pytest.fixture(trl_tools.shared_server, scope="module", name="server")
engine = pytest.fixture(trl_tools.fresh_client, name="engine")

both_ways = pytest.mark.parametrize("way", ["attach", "rollout_func"])


def test_the_example_learns_and_agrees_at_every_step(device, tmp_path, show):
    command = [sys.executable, ROOT / "examples" / "grpo.py", "--output", tmp_path, "--device", device, "--steps", "12"]
    subprocess.run(command, check=True, timeout=600)
    history = json.loads((tmp_path / "history.json").read_text())

    first, last = (statistics.mean(step["reward"] for step in part) for part in (history[:2], history[-2:]))
    gap = max(step["mean_gap"] for step in history)
    show(f"reward {first:.2f} to {last:.2f}; largest mean gap {gap:.1e}")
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


def grpo(way, folder, engine, model=None, *, options=None, **fields):
    if way == "attach":
        return moiety.trl.attach(build_trainer(folder, model, **fields), engine, **options or {})
    rollouts = moiety.trl.rollout_func(engine, **options or {})
    return build_trainer(folder, model, keywords=dict(rollout_func=rollouts, callbacks=[rollouts]), **fields)


@pytest.mark.parametrize("lora", [True, False])
def test_the_rollout_function_pushes_the_final_weights_though_it_is_not_listed_as_a_callback(lora, engine, tmp_path):
    trainer = build_trainer(tmp_path, lora=lora, keywords=dict(rollout_func=moiety.trl.rollout_func(engine)))
    trainer.train()
    assert_serves(engine, trainer, step=2)


def test_the_rollout_function_leaves_vllms_settings_unused_as_trl_does(engine, tmp_path):
    fields = dict(vllm_structured_outputs_regex="a", vllm_max_model_length=4096, max_steps=1)
    assert grpo("rollout_func", tmp_path, engine, **fields).train().global_step == 1


@both_ways
@pytest.mark.parametrize("lora", [True, False])
def test_the_engine_has_the_final_weights_even_after_a_resumed_run_without_a_rollout(way, lora, engine, tmp_path):
    first = grpo(way, tmp_path, engine, lora=lora, save_strategy="steps", save_steps=2)
    first.train()
    assert_serves(engine, first, step=2)
    for trainer in (first, grpo(way, tmp_path, engine, lora=lora)):
        if lora:
            engine.unload_adapter("policy")
        else:
            engine.push_weights(bundled.MODEL, version=0)
        generated = engine.status().generated_tokens
        trainer.train(resume_from_checkpoint=True)
        assert engine.status().generated_tokens == generated
        assert_serves(engine, trainer, step=2)


@both_ways
def test_training_stops_on_another_base_unless_that_is_on_purpose(way, engine, tmp_path):
    engine.push_weights({"lm_head.weight": load_model(bundled.MODEL).lm_head.weight.roll(1, 0)}, partial=True)
    generated = engine.status().generated_tokens
    with pytest.raises(moiety.Error, match="base weights are not the engine's"):
        grpo(way, tmp_path, engine).train()
    assert engine.status().generated_tokens == generated
    assert grpo(way, tmp_path, engine, options=dict(allow_mismatch=True), max_steps=1).train().global_step == 1
    with pytest.raises(moiety.Error, match="log-probabilities are"):
        grpo(way, tmp_path, engine, options=dict(allow_mismatch=True, max_gap=0.5)).train()


@both_ways
@pytest.mark.parametrize("lora", [True, False])
def test_training_stops_on_another_config(way, lora, engine, tmp_path):
    model = load_model(bundled.MODEL)
    model.config.routed_scaling_factor = 2.0
    with pytest.raises(moiety.Error, match="does not match the engine"):
        grpo(way, tmp_path, engine, model, lora=lora).train()


@both_ways
@pytest.mark.parametrize("intrusion", ["adapter", "base"])
def test_training_stops_if_another_run_pushes_under_the_same_version(way, intrusion, engine, server, tmp_path):
    generate, norm = engine.generate, load_model(bundled.MODEL).model.norm.weight.detach()

    def overtaken(*prompts, **fields):
        if intrusion == "adapter":
            server.push_adapter("policy", bundled.SHOUT_ADAPTER, version=0)
        else:
            server.push_weights({"model.norm.weight": norm * 1.001}, partial=True, version=0)
        return generate(*prompts, **fields)

    trainer = grpo(way, tmp_path, engine)
    with mock.patch.object(engine, "generate", overtaken), pytest.raises(moiety.Error, match="other weights"):
        trainer.train()


@both_ways
def test_training_stops_if_the_model_computes_otherwise_than_its_weights_and_config_say(way, engine, tmp_path):
    model = load_model(bundled.MODEL)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 0.5)
    with pytest.raises(moiety.Error, match="at step 0 the engine's log-prob"):
        grpo(way, tmp_path, engine, model).train()


@both_ways
def test_a_prompt_without_room_is_left_out_of_the_loss(way, engine, tmp_path, caplog):
    long, nearly = "Count" + " one" * CONTEXT, "Count" + " one" * (CONTEXT - 6)
    trainer = grpo(way, tmp_path, engine, prompts=[long], per_device_train_batch_size=4, max_steps=1, lora=False)
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()  # The rewards differ, so there would be a gradient.
    assert trainer.state.log_history[0]["reward_std"] > 0
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert str(CONTEXT) in caplog.text

    trainer = grpo(way, tmp_path, engine, prompts=[long, nearly, *PROMPTS[:2]], max_steps=1, lora=False)
    trainer.train()
    assert 0 < trainer.state.log_history[0]["grad_norm"] < math.inf


@pytest.mark.parametrize("trainer", ["bf16", "nf4"])
def test_rounding_and_quantisation_pass_the_agreement_check(trainer, tmp_path):
    fields = {}
    if trainer == "nf4":
        pytest.importorskip("bitsandbytes")
        quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        fields = dict(quantization_config=quantisation, device_map="cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=torch.bfloat16, **fields)
    with serve(quantised_model(bundled.MODEL).folder if trainer == "bf16" else bundled.MODEL) as engine:
        assert grpo("attach", tmp_path, engine, model).train().global_step == 2
