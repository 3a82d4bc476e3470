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
    """Tensor-parallel groups lie within a host."""

    tp: int
    dp: int
    travels: bool = True  # Whether tokens go to other ranks' experts.
    ranks_per_host: int = GPUS_PER_HOST
    peer_memory: bool = True

    @property
    def ranks(self) -> int:
        return self.tp * self.dp


@dataclass(frozen=True)
class Collective:
    link: Link
    sent_bytes: float


def layer_collectives(layout: Layout, tokens: int, row_bytes: int, top_k: int) -> list[Collective]:
    """One layer's collectives, attention included, when each data-parallel group decodes `tokens` sequences.

    A test checks these counts against the engine's, but for the rows in peer memory, which assume uniform routing.
    """
    tp, members, hosts = layout.tp, layout.ranks_per_host, layout.ranks // layout.ranks_per_host
    gathered = tokens * row_bytes * (tp - 1) / tp
    after_experts = gathered if layout.travels and tokens % tp == 0 else 2 * gathered
    found = [Collective(WITHIN_HOST, 2 * gathered), Collective(WITHIN_HOST, after_experts)]
    if layout.travels:
        share = math.ceil(tokens / tp)
        routes = 8 * top_k + 4  # Bytes of a token's expert slots, their weights, and its adapter slot.
        record = 16 * math.ceil((row_bytes + routes) / 16)
        found += [Collective(BETWEEN_HOSTS, (hosts - 1) * share * size) for size in (record, row_bytes)]
        routed = row_bytes * (1 - (1 - 1 / layout.ranks) ** top_k)  # A rank gets a row if it has one of its experts.
        sizes = (routed + routes, routed) if layout.peer_memory else (record, row_bytes)
        found += [Collective(WITHIN_HOST, (members - 1) * hosts * share * size) for size in sizes]
    return [collective for collective in found if collective.sent_bytes > 0]


def bytes_between_hosts(collectives: list[Collective]) -> float:
    return sum(collective.sent_bytes for collective in collectives if collective.link is BETWEEN_HOSTS)


def project(layout: Layout, bandwidth: float, layer_overhead: float) -> str:
    """One row of the table. It assumes that experts are balanced, and that no work overlaps a collective."""
    sequences = SEQUENCES_PER_GPU * layout.ranks
    tokens = sequences // layout.dp
    kv_heads = max(KV_HEADS / layout.tp, 1)
    attention = HIDDEN * HEAD * 2 * (HEADS / layout.tp + kv_heads) + tokens * CONTEXT * 2 * kv_heads * HEAD
    experts = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** sequences) * 3 * HIDDEN * WIDTH / layout.ranks
    reads = 2 * (LAYERS * (attention + EXPERTS * HIDDEN + experts) + VOCABULARY * HIDDEN / layout.tp)
    layer = layer_collectives(layout, tokens, 2 * HIDDEN, TOP_K)
    sampling = [Collective(WITHIN_HOST, 32 * tokens * (layout.tp - 1))] if layout.tp > 1 else []
    talking = sum(each.link.latency + each.sent_bytes / each.link.rate for each in layer * LAYERS + sampling)
    step = reads / bandwidth + LAYERS * layer_overhead + talking
    cells = [layout.ranks, f"TP {layout.tp} x DP {layout.dp} + EP", len(layer)]
    cells += [f"{bytes_between_hosts(layer) / 1e6:.2f} MB", f"{step * 1e3:.0f} ms", f"{talking / step:.0%}"]
    return "| " + " | ".join(map(str, [*cells, f"{round(sequences / step, -2):,.0f}"])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="from `make bench`, with the row decode_b64_of_floor")
    decode = json.loads(parser.parse_args().figures.read_text())["raw"]["decode"]
    run = next(run for run in decode["runs"] if run["batch_size"] == 64)
    # What a layer of Qwen3-30B-A3B takes beyond its reads. The floor counts 16 bits for its experts, which have 12.125.
    unread = run["distinct_experts"] * 3 * 2048 * 768 * (16 - 12.125) / 8
    overhead = run["step_seconds"] * (1 - run["of_floor"]) / 48 + unread / decode["copy_bytes_per_second"]
    print(
        "| GPUs | Layout | Collectives a layer | A rank sends other hosts, a layer | Step | In collectives | Tokens/s |"
    )
    print("|---|---|---|---|---|---|---|")
    for gpus in (8, 16, 32, 64):
        print(project(Layout(4, gpus // 4), decode["copy_bytes_per_second"], overhead))


if __name__ == "__main__":
    main()
