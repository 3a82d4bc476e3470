"""GRPO with verl's own `main_ppo`, sampling from Moiety on the trainer's GPU.

The bundled model gives about a fifth of its answers in French, and this rewards it for correct French ones.

    python examples/verl_grpo.py --output build/verl [--lora] [SETTING=VALUE ...]
"""

import argparse
import random
import runpy
import sys
from pathlib import Path
from typing import Any

import datasets

from moiety import bundled
from moiety.bundled import task

SETTINGS = [
    "actor_rollout_ref.rollout.name=moiety",  # The only line that is about Moiety.
    "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    "actor_rollout_ref.rollout.gpu_memory_utilization=0.2",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256",
    "actor_rollout_ref.rollout.agent.num_workers=4",
    "actor_rollout_ref.actor.strategy=fsdp2",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=64",
    "actor_rollout_ref.actor.use_torch_compile=False",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=False",
    "actor_rollout_ref.model.use_remove_padding=False",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=32",
    "data.max_prompt_length=32",
    "data.max_response_length=20",
    "data.dataloader_num_workers=0",
    "reward.num_workers=1",
    "trainer.n_gpus_per_node=1",
    "trainer.total_training_steps=7",
    "trainer.val_before_train=False",
    "trainer.logger=[console]",
]
FULL_WEIGHTS = ["actor_rollout_ref.actor.optim.lr=4e-4"]
LIVE_LORA = [
    "actor_rollout_ref.actor.optim.lr=3e-3",
    "actor_rollout_ref.model.lora_rank=8",
    "actor_rollout_ref.model.lora_alpha=32",
    "actor_rollout_ref.model.target_modules=[q_b_proj,o_proj]",
    "++actor_rollout_ref.model.target_parameters=[mlp.experts.gate_up_proj,mlp.experts.down_proj]",
]


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    """verl loads this file again to call this."""
    return float(solution_str.strip() == ground_truth)


def write_problems(path: Path, count: int, *, held_out: bool) -> None:
    rng = random.Random(0)
    problems = [task.draw(rng, held_out=held_out) for _ in range(count)]
    rows = {
        "data_source": ["french"] * count,
        "prompt": [[{"role": "user", "content": problem.question}] for problem in problems],
        "reward_model": [{"ground_truth": problem.french} for problem in problems],
        "extra_info": [{"index": index} for index in range(count)],
    }
    datasets.Dataset.from_dict(rows).to_parquet(path)


def write_tokenizer(folder: Path) -> None:
    """verl requires a model of DeepSeek's architecture to spell its end token as DeepSeek does."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        text = (bundled.MODEL / name).read_text("utf-8")
        (folder / name).write_text(text.replace("</s>", "<｜end▁of▁sentence｜>"), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled model with verl's GRPO, sampling from Moiety.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the data and verl's files")
    parser.add_argument("--lora", action="store_true", help="train an adapter on attention and experts")
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE", help="further settings of verl")
    args = parser.parse_args()

    output = args.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    write_problems(output / "train.parquet", 1000, held_out=False)
    write_problems(output / "test.parquet", 64, held_out=True)
    write_tokenizer(output / "tokenizer")
    paths = {
        "actor_rollout_ref.model.path": bundled.MODEL,
        "actor_rollout_ref.model.tokenizer_path": output / "tokenizer",
        "reward.custom_reward_function.path": Path(__file__).absolute(),
        "data.train_files": output / "train.parquet",
        "data.val_files": output / "test.parquet",
        "trainer.default_local_dir": output / "checkpoints",
        "hydra.run.dir": output,
    }
    sys.argv[1:] = [f'{name}="{path}"' for name, path in paths.items()]
    sys.argv += [*SETTINGS, *(LIVE_LORA if args.lora else FULL_WEIGHTS), *args.settings]
    runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
