"""Works out which part of a DTensor this process holds, without any communication."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_Cuts = tuple[tuple[int, int, int], ...]  # For each mesh axis that shards a dimension: ranks, own place, split factor.


def local_indices(tensor: Any) -> list[Indices] | None:
    """For each dimension, the indices in the whole tensor of what `tensor.to_local()` holds.

    None if this process is outside the mesh, or if its values are not the tensor's own, as with partial sums.
    """
    kinds = {type(placement).__name__ for placement in tensor.placements}
    if tensor.device_mesh.get_coordinate() is None or not kinds <= {"Replicate", "Shard", "_StridedShard"}:
        return None
    return [_indices(size, _cuts(tensor, dim)) for dim, size in enumerate(tensor.shape)]


def holds_blocks(tensor: Any) -> bool:
    """Whether the indices of every rank have no gaps. All ranks of the mesh get the same answer.

    FSDP over tensor or expert parallelism shards with a stride, which the later mesh axes then undo.
    """
    for dim, size in enumerate(tensor.shape):
        cuts = _cuts(tensor, dim)
        ranks = [cut[0] for cut in cuts]
        for axis, (_, _, factor) in enumerate(cuts):
            if factor > 1 and (factor != math.prod(ranks[axis + 1 :]) or size % (factor * math.prod(ranks[:axis]))):
                return False
    return True


def _cuts(tensor: Any, dim: int) -> _Cuts:
    mesh = tensor.device_mesh
    return tuple(
        (mesh.size(axis), place, getattr(placement, "split_factor", 1))
        for axis, (placement, place) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True))
        if hasattr(placement, "dim") and placement.dim % tensor.ndim == dim
    )


@functools.lru_cache(maxsize=256)
def _indices(size: int, cuts: _Cuts) -> Indices:
    indices = np.arange(size, dtype=np.int64)
    for ranks, place, factor in cuts:
        indices = np.concatenate([_chunk(_chunk(indices, factor, part), ranks, place) for part in range(factor)])
    return indices


def _chunk(indices: Indices, count: int, number: int) -> Indices:
    """As `torch.chunk` divides: equal shares, rounded up, until nothing is left."""
    share = -(-len(indices) // count)
    return indices[share * number : share * (number + 1)]
