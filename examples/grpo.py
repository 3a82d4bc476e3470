"""Reinforcement learning with TRL's GRPOTrainer, unmodified, sampling from Moiety.

The bundled model gives about a fifth of its answers in French, and this rewards it for correct French ones.
Each step pushes the adapter, and TRL logs how far the engine's log-probabilities are from the trainer's.

    python examples/grpo.py --output build/grpo
"""

import argparse
import copy
import json
import random
from pathlib import Path
from typing import Any

import datasets
import matplotlib.figure
import peft
import torch
import transformers
import trl

import moiety
import moiety.trl
from moiety import bundled
from moiety.bundled import task

LORA = peft.LoraConfig(
    r=8,
    lora_alpha=64,
    target_modules=["layers.2.self_attn.o_proj"],
    target_parameters=["layers.2.mlp.experts.down_proj"],
)
# The keys of history.json, and their names in TRL's log.
METRICS = {"reward": "reward", "mean_gap": "sampling/sampling_logp_difference/mean", "bfloat16_gap": "bfloat16_gap"}


def train(engine: moiety.Client, args: argparse.Namespace) -> list[dict[str, float]]:
    """Returns the reward and the agreement of each step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundled.MODEL)

    def reward(completions: list[str], answer: list[str], log_metric: Any, **batch: Any) -> list[float]:
        if args.dtype == "bfloat16":
            prompts = tokenizer(batch["prompts"]).input_ids
            log_metric("bfloat16_gap", bfloat16_gap(trainer.model, prompts, batch["completion_ids"]))
        return [float(given == wanted) for given, wanted in zip(completions, answer, strict=True)]

    rng = random.Random(0)
    problems = [task.draw(rng) for _ in range(1000)]
    config = trl.GRPOConfig(
        output_dir=str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=64,
        num_generations=8,
        max_completion_length=20,
        learning_rate=1e-2,
        use_cpu=args.device == "cpu",
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    dataset = datasets.Dataset.from_list([{"prompt": p.question, "answer": p.french} for p in problems])
    trainer = trl.GRPOTrainer(
        load_base(torch.float32), reward, config, dataset, processing_class=tokenizer, peft_config=LORA
    )
    moiety.trl.attach(trainer, engine)
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    return [{name: entry[key] for name, key in METRICS.items() if key in entry} for entry in steps]


def load_base(dtype: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(bundled.MODEL, dtype=dtype)


def bfloat16_gap(model: Any, prompts: list[list[int]], completions: list[list[int]]) -> float:
    """The yardstick for a BF16 engine: how far transformers itself moves when it runs these weights in BF16."""
    exact = moiety.trl.Rollout(prompt_ids=prompts, completion_ids=completions, logprobs=[])
    exact["logprobs"] = moiety.trl.score(model, exact)
    base = load_base(torch.bfloat16).to(model.device)
    rounded = peft.get_peft_model(base, copy.deepcopy(LORA), autocast_adapter_dtype=False)
    peft.set_peft_model_state_dict(rounded, peft.get_peft_model_state_dict(model))
    return moiety.trl.agreement(rounded, exact).mean_gap


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(10, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = range(1, len(history) + 1)
    left.plot(steps, [step["reward"] for step in history])
    left.set(title="Correct answers in French", xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    for key, label in (("mean_gap", "Moiety"), ("bfloat16_gap", "transformers in BF16")):
        if key in history[0]:
            right.semilogy(steps, [step[key] for step in history], label=label)
    right.set(title="Against the FP32 trainer", xlabel="step", ylabel="mean gap in log-probability")
    right.legend()
    for axes in (left, right):
        axes.locator_params("x", integer=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled model with GRPO, sampling from Moiety.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for history.json and grpo.png")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="the engine's; default: float32 on the CPU")
    args = parser.parse_args()
    args.dtype = args.dtype or ("float32" if args.device == "cpu" else "bfloat16")
    transformers.logging.disable_progress_bar()

    flags = ["--enable-expert-parallel", "--device", args.device, "--dtype", args.dtype]
    flags += ["--num-gpu-blocks-override", "512"]  # Leave the GPU's memory to the trainer.
    with moiety.launch(bundled.MODEL, ranks=args.ranks, args=flags, quiet=True) as engine:
        history = train(engine, args)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "history.json").write_text(json.dumps(history, indent=1))
    plot(history, args.output / "grpo.png")
    print(f"Wrote {args.output / 'grpo.png'}")


if __name__ == "__main__":
    main()
