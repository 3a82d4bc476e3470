"""Times `moiety generate` and transformers on the same CPU cores, for prefill and for decode.

Both sides run the same random prompts, greedily. Decode is timed by difference: a run with more new tokens, less a run
with one. Each run's figure is its best of several. Use `taskset` to choose the cores.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from moiety.launcher import engine_command, engine_environment

Prompts = list[list[int]]
# Takes prompts and a count, and returns the seconds that generating that many tokens after each prompt took.
Timer = Callable[[Prompts, int], float]

DECODE_PROMPT_TOKENS = 16
DECODE_BATCHES = (1, 8)


def moiety_timer(model: Path, dtype: str, threads: int) -> Timer:
    def seconds(prompts: Prompts, new_tokens: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            requests, results, report = (Path(folder) / name for name in ("in.jsonl", "out.jsonl", "report.json"))
            settings = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
            requests.write_text("".join(json.dumps({"prompt_token_ids": p, **settings}) + "\n" for p in prompts))
            flags = {
                "--model": model,
                "--input": requests,
                "--output": results,
                "--report": report,
                "--device": "cpu",
                "--dtype": dtype,
                "--threads": threads,
                "--max-model-len": len(prompts[0]) + new_tokens + 1,
                "--max-num-seqs": len(prompts),
            }
            words = [str(word) for flag in flags.items() for word in flag]
            command = engine_command(["generate", *words, "--no-enable-prefix-caching"])
            done = subprocess.run(command, env=engine_environment(), capture_output=True, text=True)
            if done.returncode != 0:
                sys.exit(f"moiety generate failed:\n{done.stderr}")
            return float(json.loads(report.read_text())["seconds"])

    return seconds


def transformers_timer(model: Path, dtype: str, threads: int) -> Timer:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()

    def seconds(prompts: Prompts, new_tokens: int) -> float:
        tokens, cache = torch.tensor(prompts), None
        start = time.perf_counter()
        with torch.inference_mode():
            for _ in range(new_tokens):
                output = network(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
                tokens, cache = output.logits.argmax(-1), output.past_key_values
        return time.perf_counter() - start

    seconds([[0] * DECODE_PROMPT_TOKENS], 2)  # Warms PyTorch up.
    return seconds


def tokens_per_second(timer: Timer, vocabulary: int, args: argparse.Namespace) -> dict[str, float]:
    def best(batch: int, length: int, new_tokens: int) -> float:
        draws = random.Random(0)
        prompts = [[draws.randrange(vocabulary) for _ in range(length)] for _ in range(batch)]
        return min(timer(prompts, new_tokens) for _ in range(args.repeats))

    rates = {f"prefill, {args.prompt_tokens} tokens": args.prompt_tokens / best(1, args.prompt_tokens, 1)}
    for batch in DECODE_BATCHES:
        seconds = best(batch, DECODE_PROMPT_TOKENS, 1 + args.decode_tokens) - best(batch, DECODE_PROMPT_TOKENS, 1)
        if seconds <= 0:
            sys.exit("decoding took too little time to measure; raise --decode-tokens")
        rates[f"decode, batch {batch}"] = batch * args.decode_tokens / seconds
    return rates


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face model folder")
    parser.add_argument("--dtype", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16", "float32"])
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=positive, default=512)
    parser.add_argument("--decode-tokens", type=positive, default=32)
    parser.add_argument("--repeats", type=positive, default=2)
    args = parser.parse_args()
    if not (args.model / "config.json").is_file():
        parser.error(f"{args.model} has no config.json")
    return args


def main() -> None:
    args = parse_arguments()
    vocabulary = json.loads((args.model / "config.json").read_text())["vocab_size"]
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    print(f"Tokens/s with --threads {args.threads}; {versions}\n")
    print("| Weights | Work | Moiety | transformers | Ratio |\n|---|---|---|---|---|")
    for dtype in args.dtype:
        ours = tokens_per_second(moiety_timer(args.model, dtype, args.threads), vocabulary, args)
        theirs = tokens_per_second(transformers_timer(args.model, dtype, args.threads), vocabulary, args)
        for work, rate in ours.items():
            print(f"| {dtype} | {work} | {rate:.1f} | {theirs[work]:.1f} | {rate / theirs[work]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
