"""Four ranks that share one GPU, against one rank on that GPU: what the exchange and the collectives cost.

The ranks share the GPU's multiprocessors and memory, and no tensor crosses a link, so this says nothing of NVLink.
Run it under scripts/with_mps.sh. It prints its figures as JSON.
"""

import json
import random
import subprocess
import sys
import time

from provenance import ROOT
from shapes import QWEN, read_shape

import moiety

LAYERS, SEQUENCES, PROMPT_TOKENS, SHORT_PROMPT_TOKENS, OUTPUT_TOKENS = 12, 64, 896, 8, 256
# Name: (ranks, flags).
LAYOUTS = {
    "one_rank": (1, ""),
    "dp4_ep": (4, "--data-parallel-size 4 --enable-expert-parallel"),
    "tp4_ep": (4, "--enable-expert-parallel"),
}
# The rows of `make bench`: (layout, phase). TP 4 has none for prefill, whose large all-reduces go through NCCL, and so
# through sockets when ranks share a GPU.
ROWS = {
    "one_gpu_dp4_ep_prefill_of_one_rank": ("dp4_ep", "prefill"),
    "one_gpu_dp4_ep_decode_of_one_rank": ("dp4_ep", "decode"),
    "one_gpu_tp4_ep_decode_of_one_rank": ("tp4_ep", "decode"),
}

Speeds = dict[str, dict[str, float]]  # Tokens a second, by layout and phase.


def start(layout: str) -> moiety.Client:
    ranks, flags = LAYOUTS[layout]
    flags += f" --device cuda --load-format dummy --max-loras 0 --max-model-len 2048 --max-num-seqs {SEQUENCES}"
    arguments = [*flags.split(), "--num-gpu-blocks-override", "4096", "--num-speculative-tokens", "0"]
    arguments += ["--hf-overrides", json.dumps({"num_hidden_layers": LAYERS})]
    return moiety.launch(read_shape(QWEN).folder, ranks=ranks, args=arguments, quiet=True)


def tokens_per_second(engine: moiety.Client, phase: str) -> float:
    rng = random.Random(phase)
    length, outputs = (PROMPT_TOKENS, 1) if phase == "prefill" else (SHORT_PROMPT_TOKENS, OUTPUT_TOKENS)
    prompts = [rng.choices(range(150_000), k=length) for _ in range(SEQUENCES + 16)]
    engine.generate(prompts[SEQUENCES:], max_tokens=2, ignore_eos=True)
    begun = time.perf_counter()
    engine.generate(prompts[:SEQUENCES], max_tokens=outputs, ignore_eos=True)
    return SEQUENCES * (length if phase == "prefill" else outputs) / (time.perf_counter() - begun)


def measure() -> Speeds:
    speeds: Speeds = {}
    for layout in LAYOUTS:
        phases = {phase for wanted, phase in ROWS.values() if layout in (wanted, "one_rank")}
        with start(layout) as engine:
            speeds[layout] = {phase: tokens_per_second(engine, phase) for phase in sorted(phases)}
    return speeds


def measure_under_mps() -> Speeds:
    command = [str(ROOT / "scripts" / "with_mps.sh"), sys.executable, __file__]
    speeds: Speeds = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return speeds


def share_of_one_rank(speeds: Speeds, row: str) -> float:
    layout, phase = ROWS[row]
    return speeds[layout][phase] / speeds["one_rank"][phase]


if __name__ == "__main__":
    print(json.dumps(measure()))
