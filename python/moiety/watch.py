"""`python -m moiety status --watch`: throughput, queue, cache and expert load per rank, redrawn as they change."""

import sys
import time
from collections.abc import Sequence

import grpc
import numpy as np
import numpy.typing as npt

from moiety.client import Client
from moiety.errors import Error
from moiety.v1 import balance_pb2, balance_pb2_grpc, engine_pb2

_BAR = 30
_CLEAR = "\x1b[H\x1b[J"


def run(client: Client, interval: float) -> None:
    """Prints a frame every `interval` seconds until interrupted: in place on a terminal, else one after another."""
    if not 0 < interval <= 86400:
        raise Error(f"--watch takes seconds, above 0 and up to a day, not {interval:g}")
    before, then = None, 0.0
    while True:
        status, now = client.status(), time.monotonic()
        frame = "\n".join([*_engine_lines(status, before, now - then), *_expert_lines(client, status)])
        print(_CLEAR + frame if sys.stdout.isatty() else frame + "\n", flush=True)
        before, then = status, now
        time.sleep(interval)


def rank_loads(
    loads: Sequence[Sequence[int]], expert_map: Sequence[Sequence[int]], ranks: int
) -> npt.NDArray[np.float64]:
    """The tokens of each [MoE layer, rank], given each expert's tokens and the expert in each expert slot.

    An expert's replicas are taken to share its tokens evenly.
    """
    rows = []
    for tokens, layer in zip(loads, expert_map, strict=True):
        experts = np.array(layer)
        by_expert_slot = np.array(tokens, np.float64)[experts] / np.bincount(experts)[experts]
        rows.append(by_expert_slot.reshape(ranks, -1).sum(axis=1))
    return np.array(rows)


def _engine_lines(
    status: engine_pb2.StatusResponse, before: engine_pb2.StatusResponse | None, seconds: float
) -> list[str]:
    def counter(name: str) -> str:
        total = getattr(status, name)
        return f"{total:,}" + (f" ({(total - getattr(before, name)) / seconds:,.0f}/s)" if before else "")

    state = status.refusal or ("paused" if status.paused else "serving")
    cached = status.cached_tokens / max(status.prompt_tokens, 1)
    lines = [
        f"model      {status.model}, version {status.base_version}, on {status.ranks} x {status.device}",
        f"state      {state}",
        f"samples    {status.running:,} running, {status.waiting:,} waiting, {status.finished_samples:,} finished",
        f"steps      {counter('steps')}",
        f"prompt     {counter('prompt_tokens')} tokens, {cached:.0%} cached",
        f"generated  {counter('generated_tokens')} tokens",
        f"KV cache   {status.used_pages:,} of {status.total_pages:,} pages, {status.preemptions:,} preemptions",
    ]
    if status.dummy_weights:
        lines.append("weights    dummy: some are still random")
    for push in status.open_pushes:
        target = f"adapter {push.adapter}" if push.adapter else "base weights"
        lines.append(f"push       {target}, from {push.sender}, open for {push.age_seconds:.0f} s")
    if status.draft_tokens:
        accepted = status.accepted_draft_tokens / status.draft_tokens
        lines.append(f"drafts     {counter('draft_tokens')} tokens, {accepted:.0%} accepted")
    # Control characters in a path or a name must not reach the terminal.
    return [line if line.isprintable() else ascii(line)[1:-1] for line in lines]


def _expert_lines(client: Client, status: engine_pb2.StatusResponse) -> list[str]:
    if not status.moe_layers:
        return []
    stub = balance_pb2_grpc.BalanceStub(client.connection.channel)
    try:
        loads = client.connection.call(stub.ExpertLoads, balance_pb2.ExpertLoadsRequest())
    except Error as error:
        if type(error) is not Error or error.code != grpc.StatusCode.FAILED_PRECONDITION:
            raise
        return [f"experts    {error.message}"]
    placement = client.connection.call(stub.ExpertMap, balance_pb2.ExpertMapRequest())
    expert_map = [layer.experts for layer in placement.layers]
    table = rank_loads([layer.tokens for layer in loads.layers], expert_map, placement.ranks)
    if not table.any():
        return ["experts    no tokens counted yet"]
    totals = table.sum(axis=0)
    relative = table / np.maximum(table.mean(axis=1, keepdims=True), 1e-9)
    lines = [
        f"experts    imbalance {loads.imbalance:.2f} over {loads.steps:,} steps, {placement.experts_moved:,} moved",
        "",
        f"rank  {'expert tokens':>14}  {'':{_BAR}}  of mean  in its worst MoE layer",
    ]
    for rank, total in enumerate(totals):
        bar, worst = "#" * round(_BAR * total / totals.max()), relative[:, rank].argmax()
        share = f"{total / totals.mean():7.2f}  {relative[worst, rank]:.2f} in {worst}"
        lines.append(f"{rank:4}  {total:14,.0f}  {bar:{_BAR}}  {share}")
    return lines
