"""Works out which elements have changed since the last push, and lays them out as the engine expects a delta."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moiety.errors import Error
from moiety.push.checksum import MODULUS, Bits, hash_elements, hash_run, is_quantised, stored_bits
from moiety.push.chunks import Part
from moiety.push.tensors import ITEM_SIZES, Box, Bytes, Runs, Shape, Shard

_THREADS = min(os.cpu_count() or 1, 8)


class Change(NamedTuple):
    """What a trainer rank tells the others about its shard's delta."""

    dtype: str  # The engine's stored type.
    changed: int
    checksum: int  # Of the shard after the change.


class Delta(NamedTuple):
    change: Change
    indices: Bytes
    values: Bytes

    def parts(self, tensor: int, shape: Shape, changes: list[Change], position: int) -> list[Part]:
        """The indices of all senders come first, then their values. This sender has `changes[position]`."""
        before, total = sum(other.changed for other in changes[:position]), sum(other.changed for other in changes)
        values_start = total * _index_size(shape) + before * ITEM_SIZES[self.change.dtype]
        return [
            Part(tensor, [Runs(before * _index_size(shape), len(self.indices))], self.indices),
            Part(tensor, [Runs(values_start, len(self.values))], self.values),
        ]


def declare_delta(spec: dict[str, Any], changes: list[Change]) -> bool:
    """Turns `spec` into a delta with the changes of all its senders, unless the whole tensor is smaller."""
    shape, changed = spec["shape"], sum(change.changed for change in changes)
    if changed * (_index_size(shape) + ITEM_SIZES[changes[0].dtype]) >= math.prod(shape) * ITEM_SIZES[spec["dtype"]]:
        return False
    checksum = sum(change.checksum for change in changes) % MODULUS
    spec.update(dtype=changes[0].dtype, delta=dict(changed=changed, checksum=checksum))
    return True


@dataclass
class _Copy:
    dtype: str
    place: tuple[Shape, Box]
    first_index: int
    bits: Bits
    checksum: int


class Baseline:
    """A host copy of what this process last sent, as the engine stores it. It is of no use after a failed push."""

    def __init__(self) -> None:
        self.version: int | None = None
        self._copies: dict[str, _Copy] = {}

    def remember(self, shards: list[Shard], stored_dtypes: list[str]) -> None:
        """A shard that is not a single run of its tensor is not kept, and so is sent whole each time."""
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._remember, shards, stored_dtypes))

    def advance(self, shards: list[Shard]) -> dict[str, Delta]:
        """Brings the copies up to date, and returns the delta of each shard that has a copy."""
        with ThreadPoolExecutor(_THREADS) as pool:
            deltas = pool.map(self._advance, shards)
            return {shard.name: delta for shard, delta in zip(shards, deltas, strict=True) if delta}

    def _remember(self, shard: Shard, dtype: str) -> None:
        if is_quantised(shard, dtype):
            raise Error(
                f"the engine would have to quantise {shard.name!r}, so it takes no delta of it; "
                "push it without delta=True, or push its packed form"
            )
        runs = shard.runs()
        self._copies.pop(shard.name, None)
        if dtype and len(runs) == 1 and runs[0].number == 1:
            bits, first = stored_bits(shard, dtype).copy(), runs[0].offset
            self._copies[shard.name] = _Copy(dtype, (shard.shape, shard.box), first, bits, hash_run(bits, first))

    def _advance(self, shard: Shard) -> Delta | None:
        copy = self._copies.get(shard.name)
        if copy is None or copy.place != (shard.shape, shard.box) or is_quantised(shard, copy.dtype):
            return None
        bits = stored_bits(shard, copy.dtype)
        changed = np.flatnonzero(bits != copy.bits)
        indices, values = changed + copy.first_index, bits[changed]
        gain = hash_elements(values, indices) - hash_elements(copy.bits[changed], indices)
        copy.checksum = (copy.checksum + gain) % MODULUS
        copy.bits[changed] = values
        packed = indices.astype(f"<u{_index_size(shard.shape)}")
        return Delta(Change(copy.dtype, len(changed), copy.checksum), packed.view(np.uint8), values.view(np.uint8))


def _index_size(shape: Shape) -> int:
    return 8 if math.prod(shape) > 1 << 32 else 4
