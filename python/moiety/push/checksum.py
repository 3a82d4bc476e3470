"""The engine's weight checksums, computed on the trainer's side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moiety.errors import Error
from moiety.push.tensors import FLOAT_TYPES, TYPE_NAMES, Shard, describe

Bits = NDArray[np.unsignedinteger[Any]]

MODULUS = 1 << 64
_BLOCK = 1 << 16
_SAME_BYTES = ({"F8_E4M3"}, {"U8", "I8"}, {"U8", "F8_E8M0"})


def checksum(tensor: Any, dtype: str | None = None) -> int:
    """What `checksums` returns for a weight with these values, stored as `dtype` (default: its own).

    Floats are stored as "BF16" or "F32", FP8 codes as "F8_E4M3" and their scales as "F32", MXFP4 codes as "U8" and
    their scales as "F8_E8M0", INT4 codes as "I32" and their scales as "BF16", and indices as "I32".
    For a DTensor it covers the local shard, and the shards' checksums add up modulo 2**64.
    """
    shard = describe("tensor", tensor)
    bits, total = stored_bits(shard, dtype or shard.dtype), 0
    for runs in shard.runs():
        for offset in (runs.offset + number * runs.stride for number in range(runs.number)):
            total += hash_run(bits[: runs.size], offset)
            bits = bits[runs.size :]
    return total % MODULUS


def is_quantised(shard: Shard, dtype: str) -> bool:
    """Whether the engine packs these values to store them as `dtype`."""
    return shard.dtype in FLOAT_TYPES and dtype in ("F8_E4M3", "U8", "I32")


def stored_bits(shard: Shard, dtype: str) -> Bits:
    """The values converted as the engine converts them. The result may share the shard's memory."""
    if shard.dtype in FLOAT_TYPES and dtype in ("BF16", "F32") or (shard.dtype, dtype) == ("F8_E8M0", "F32"):
        values = shard.on_host().view(TYPE_NAMES[shard.dtype])
        with np.errstate(over="ignore", invalid="ignore"):
            if shard.dtype != dtype:  # The engine, too, rounds by way of F32.
                values = values.astype(np.float32, copy=False).astype(TYPE_NAMES[dtype], copy=False)
        return values.view(f"u{values.itemsize}")
    if any({shard.dtype, dtype} <= alike for alike in _SAME_BYTES):
        return shard.on_host()
    if shard.dtype in ("I32", "I64") and dtype == "I32":
        indices = shard.on_host().view(TYPE_NAMES[shard.dtype])
        return np.where(indices == indices.astype(np.int32), indices, -1).astype(np.int32).view(np.uint32)
    raise Error(f"tensor {shard.name!r}: there is no plain conversion from {shard.dtype} to {dtype}")


def hash_elements(bits: Bits, indices: NDArray[Any]) -> int:
    """The part of a tensor's checksum that comes from these elements, as in runtime/sync/checksum.cc."""
    value = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    value += bits
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value ^= value >> np.uint64(shift)
        value *= np.uint64(factor)
    value ^= value >> np.uint64(31)
    return int(value.sum(dtype=np.uint64))


def hash_run(bits: Bits, first: int) -> int:
    """As `hash_elements`, for consecutive elements from the index `first` on."""
    blocks = ((first + start, bits[start : start + _BLOCK]) for start in range(0, len(bits), _BLOCK))
    return sum(hash_elements(block, np.arange(at, at + len(block))) for at, block in blocks) % MODULUS
