"""Trains the bundled model with TRL's AsyncGRPOTrainer, and records it. usage: URL OUTPUT_DIR TOP_K

It saves the trainer's log, its adapter after each step, and each sample with the step whose adapter it asked for.

TRL's attention is a FlashAttention kernel for GPUs. PyTorch's own stands in for it.
"""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

from moiety import bundled


def attention(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for rows, keys in zip(*(itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, rows), (key, keys), (value, keys)))
        mask = causal_lower_right(q.shape[1], k.shape[1])
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


class RecordedRollouts(async_grpo_trainer.AsyncRolloutLoop):
    async def generate_one_turn(self, prompt_ids):
        version = self.model_version
        turn = await super().generate_one_turn(prompt_ids)
        if self.model_version == version:
            with open(Path(self.config.output_dir, "turns.jsonl"), "a") as file:
                print(json.dumps(dataclasses.asdict(turn) | {"step": version - 1}), file=file)
        return turn


class RecordedTrainer(AsyncGRPOTrainer):
    loop_cls = RecordedRollouts


class SaveAdapter(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.save_pretrained(Path(args.output_dir, f"step-{state.global_step}"))


if __name__ == "__main__":
    url, output, top_k = sys.argv[1:]
    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attention)
    torch.cuda.get_device_name = lambda device: "cpu"  # TRL looks up the GPU's peak rate, for its log.
    sampling = dict(
        temperature=2.0, top_k=int(top_k), num_generations=4, max_completion_length=8, max_concurrent_rollouts=8
    )
    steps = dict(max_steps=4, max_staleness=1, learning_rate=3e-2, per_device_train_batch_size=4, logging_steps=1)
    plain = dict(use_cpu=True, bf16=False, dtype="float32", report_to="none", save_strategy="no", disable_tqdm=True)
    trainer = RecordedTrainer(
        model=str(bundled.MODEL),
        reward_funcs=reward,
        callbacks=[SaveAdapter()],
        args=AsyncGRPOConfig(output, vllm_server_base_url=url, vllm_server_timeout=60, **sampling, **steps, **plain),
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": [{"role": "user", "content": "Sort two one six."}]}] * 999
        ),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_b_proj", "o_proj"]),
    )
    trainer.train()
    Path(output, "log.json").write_text(json.dumps(trainer.state.log_history))
