"""What PyTorch reaches on the same GPU: its matrix rate, and a whole expert layer in one CUDA graph."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch
from shapes import Shape

ROTATED_BYTES = 400e6  # Read between two uses of a weight, so that it has left the L2 cache (an eighth of this).


def _random(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16) / float(size[-1] ** 0.5)


def _median_seconds(work: Callable[[], object]) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(13)]
    for mark in marks:  # Queued back to back, so that no launch is timed.
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(float(start.elapsed_time(end)) / 1e3 for start, end in pairwise(marks))


def matmul_flops() -> float:
    size = 8192
    a, b = _random(size, size), _random(size, size)
    return 2 * size**3 / _median_seconds(lambda: a @ b)


def expert_layer_seconds(shape: Shape, tokens: int) -> float:
    """Router, top-k, sort, gather, two grouped products, SwiGLU and combine, under uniform routing."""
    hidden, width, top_k = shape.hidden, shape.expert_width, shape.top_k
    touched = min(shape.experts, tokens * top_k) * 3 * hidden * width * 2
    layers = [
        (
            _random(shape.experts, hidden),
            _random(shape.experts, 2 * width, hidden),
            _random(shape.experts, hidden, width),
        )
        for _ in range(max(2, round(ROTATED_BYTES / touched)))
    ]
    x = _random(tokens, hidden) * hidden**0.5
    ids = torch.arange(shape.experts, device="cuda")

    def layer(router: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        weights, chosen = (x @ router.T).softmax(-1).topk(top_k)
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, -1)
        results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
        unsorted = torch.empty_like(results).index_copy_(0, order, results)
        return torch.bmm(weights[:, None], unsorted.view(tokens, top_k, hidden))

    return _median_seconds(lambda: [layer(*weights) for weights in layers]) / len(layers)
