"""Projects decode on 8 to 64 GPUs from the collectives of a layout and the figures of one GPU. It measures nothing."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

# Qwen3-235B-A22B in BF16.
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, EXPERTS, TOP_K, WIDTH, VOCABULARY = 94, 4096, 64, 4, 128, 128, 8, 1536, 151936
CONTEXT, SEQUENCES_PER_GPU, GPUS_PER_HOST = 1024, 16, 8


@dataclass(frozen=True)
class Link:
    """An interconnect, with assumed figures: the seconds of an empty collective, and one rank's bytes a second."""

    latency: float
    rate: float


WITHIN_HOST, BETWEEN_HOSTS = Link(6e-6, 300e9), Link(40e-6, 40e9)


@dataclass(frozen=True)
class Layout:
    tp: int
    dp: int
    exchange: str | None  # None without expert parallelism.

    @property
    def ranks(self) -> int:
        return self.tp * self.dp


@dataclass(frozen=True)
class Collective:
    span: int  # How many neighbouring ranks its members are spread over, which decides the link that it uses.
    sent_bytes: float


def layer_collectives(layout: Layout, tokens: int, row_bytes: int, top_k: int) -> list[Collective]:
    """One layer's collectives, attention included, when each data-parallel group decodes `tokens` sequences.

    A test checks these counts against the engine's.
    """
    tp, dp, ranks = layout.tp, layout.dp, layout.ranks
    found = [Collective(tp, 2 * tokens * row_bytes * (tp - 1) / tp)] * 2 if tp > 1 else []
    rows = {None: 0, "allgather": (dp - 1) * tokens, "alltoall": (ranks - 1) * math.ceil(tokens / tp)}[layout.exchange]
    if rows:
        routes = 8 * top_k + 4  # Bytes of a token's expert slots, their weights, and its adapter slot.
        found += [Collective(ranks, rows * (row_bytes + routes)), Collective(ranks, rows * row_bytes)]
    return found


def project(layout: Layout, bandwidth: float, layer_overhead: float) -> str:
    """One row of the table. It assumes that experts are balanced, and that no work overlaps a collective."""
    sequences = SEQUENCES_PER_GPU * layout.ranks
    tokens = sequences // layout.dp
    kv_heads = max(KV_HEADS / layout.tp, 1)
    attention = HIDDEN * HEAD * 2 * (HEADS / layout.tp + kv_heads) + tokens * CONTEXT * 2 * kv_heads * HEAD
    experts = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** sequences) * 3 * HIDDEN * WIDTH / layout.ranks
    reads = 2 * (LAYERS * (attention + EXPERTS * HIDDEN + experts) + VOCABULARY * HIDDEN / layout.tp)
    layer = layer_collectives(layout, tokens, 2 * HIDDEN, TOP_K)
    logits = [Collective(layout.tp, 4 * tokens * VOCABULARY * (layout.tp - 1) / layout.tp)] if layout.tp > 1 else []
    talking = 0.0
    for collective in layer * LAYERS + logits:
        link = WITHIN_HOST if collective.span <= GPUS_PER_HOST else BETWEEN_HOSTS
        talking += link.latency + collective.sent_bytes / link.rate
    step = reads / bandwidth + LAYERS * layer_overhead + talking
    cells = [layout.ranks, f"TP {layout.tp} x DP {layout.dp} + EP", len(layer)]
    cells += [f"{sum(each.sent_bytes for each in layer) / 1e6:.1f} MB", f"{step * 1e3:.0f} ms", f"{talking / step:.0%}"]
    return "| " + " | ".join(map(str, [*cells, f"{round(sequences / step, -2):,.0f}"])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="from `make bench`, with the row decode_b64_of_floor")
    decode = json.loads(parser.parse_args().figures.read_text())["raw"]["decode"]
    run = next(run for run in decode["runs"] if run["batch_size"] == 64)
    overhead = run["step_seconds"] * (1 - run["of_floor"]) / 48  # What a layer of Qwen3-30B-A3B takes above its floor.
    print("| GPUs | Layout | Collectives a layer | A rank sends a layer | Step | In collectives | Tokens/s |")
    print("|---|---|---|---|---|---|---|")
    for gpus in (8, 16, 32, 64):
        print(project(Layout(4, gpus // 4, "allgather"), decode["copy_bytes_per_second"], overhead))


if __name__ == "__main__":
    main()
