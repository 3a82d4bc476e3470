"""The engine's weight checksums, computed on the trainer's side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moiety.errors import Error
from moiety.push.tensors import Shard, describe

Bits = NDArray[np.unsignedinteger[Any]]

MODULUS = 1 << 64
_BLOCK = 1 << 16
_PLAIN_TYPES = {"F16": np.float16, "F32": np.float32, "F64": np.float64}


def checksum(tensor: Any, dtype: str | None = None) -> int:
    """What `checksums` returns for a weight with these values, stored as `dtype`: "BF16" or "F32" (default: its own).

    For a DTensor it covers the local shard, and the shards' checksums add up modulo 2**64.
    """
    shard = describe("tensor", tensor)
    bits, total = stored_bits(shard, dtype or shard.dtype), 0
    for runs in shard.runs():
        for offset in (runs.offset + number * runs.stride for number in range(runs.number)):
            total += hash_run(bits[: runs.size], offset)
            bits = bits[runs.size :]
    return total % MODULUS


def stored_bits(shard: Shard, dtype: str) -> Bits:
    """The values rounded as the engine rounds them. The result may share the shard's memory."""
    if dtype not in ("BF16", "F32") or shard.dtype not in ("BF16", *_PLAIN_TYPES):
        raise Error(f"tensor {shard.name!r}: the engine cannot store {shard.dtype} as {dtype}")
    data = shard.on_host()
    if shard.dtype == "BF16":
        halves = data.view(np.uint16)
        return halves if dtype == "BF16" else halves.astype(np.uint32) << np.uint32(16)
    with np.errstate(over="ignore"):
        values = data.view(_PLAIN_TYPES[shard.dtype]).astype(np.float32, copy=False)
    bits = values.view(np.uint32)
    if dtype == "F32":
        return bits
    rounded = np.empty(len(bits), np.uint16)
    for start in range(0, len(bits), _BLOCK):
        part = slice(start, start + _BLOCK)
        nearest = (bits[part] + np.uint32(0x7FFF) + (bits[part] >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        rounded[part] = np.where(np.isnan(values[part]), np.uint32(0x7FC0), nearest)
    return rounded


def hash_elements(bits: Bits, indices: NDArray[Any]) -> int:
    """runtime/sync/checksum.cc has the same function."""
    value = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value += bits
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value ^= value >> np.uint64(shift)
        value *= np.uint64(factor)
    value ^= value >> np.uint64(31)
    return int(value.sum(dtype=np.uint64))


def hash_run(bits: Bits, first: int) -> int:
    """Of neighbouring elements from the index `first` on."""
    blocks = ((first + start, bits[start : start + _BLOCK]) for start in range(0, len(bits), _BLOCK))
    return sum(hash_elements(block, np.arange(at, at + len(block))) for at, block in blocks) % MODULUS
