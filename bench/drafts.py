"""Counts the tokens that a step yields with suffix drafts, in a rollout of a released model at temperature 1.

The count does not depend on the device, so the CPU will do. `moiety bench drafts` measures what such a step costs.
"""

import argparse
import json

import moiety
from moiety.hub import model_folder

QUESTIONS = [
    "A tank holds 240 litres. One pipe fills it in 12 minutes, and a drain empties it in 20. With both open, how long "
    "does the empty tank take to fill? Reason step by step.",
    "Write a Python function that merges overlapping intervals, and explain how it works.",
    "How many whole numbers from 1 to 500 are divisible by 3 or by 7, but not by both? Reason step by step.",
    "Explain why the seasons are opposite in the northern and the southern hemisphere.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--drafts", type=int, default=3, help="the most for a sample in a step")
    parser.add_argument("--min-probability", type=float, default=0.1, help="less likely drafts get no row")
    args = parser.parse_args()

    config = {
        "method": "suffix",
        "num_speculative_tokens": args.drafts,
        "suffix_decoding_min_token_prob": args.min_probability,
    }
    flags = ["--speculative-config", json.dumps(config), "--max-loras", "0", "--max-model-len", "4096"]
    with moiety.launch(model_folder(args.model), args=flags) as engine:
        prompts = [engine.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]
        engine.generate(prompts, n=8, temperature=1, seed=0, max_tokens=args.max_tokens)
        status = engine.status()
    steps = status.generated_tokens - status.accepted_draft_tokens  # Summed over the samples.
    figures = {
        "tokens": status.generated_tokens,
        "tokens_a_step": status.generated_tokens / steps,
        "rows_a_step": 1 + status.draft_tokens / steps,
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
