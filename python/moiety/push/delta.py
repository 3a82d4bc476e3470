"""Works out which elements have changed since the last push."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moiety.errors import Error
from moiety.push.checksum import MODULUS, Bits, hash_elements, hash_run, is_quantised, stored_bits
from moiety.push.tensors import Box, Bytes, Shape, Shard

_THREADS = min(os.cpu_count() or 1, 8)


class Change(NamedTuple):
    """A shard's delta, but for its bytes."""

    dtype: str
    changed: int
    checksum: int  # Of the shard afterwards.


class Delta(NamedTuple):
    change: Change
    indices: Bytes
    values: Bytes


@dataclass
class _Copy:
    dtype: str
    place: tuple[Shape, Box]
    first: int
    bits: Bits
    checksum: int


def index_size(shape: Shape) -> int:
    return 8 if math.prod(shape) > 1 << 32 else 4


class Baseline:
    """A host copy of what this process last sent, as the engine stores it. It is of no use after a failed push."""

    def __init__(self) -> None:
        self.version: int | None = None
        self._copies: dict[str, _Copy] = {}

    def remember(self, shards: list[Shard], stored_dtypes: list[str]) -> None:
        """A shard that is not a single run of its tensor is not kept, and so is sent whole each time."""
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._remember, shards, stored_dtypes))

    def advance(self, shards: list[Shard]) -> list[Delta | None]:
        """Brings the copies up to date, and returns the difference for each shard that has one."""
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(self._advance, shards))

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
        if copy is None or copy.place != (shard.shape, shard.box):
            return None
        if is_quantised(shard, copy.dtype):
            return None  # It was packed last time. `remember` refuses it.
        bits = stored_bits(shard, copy.dtype)
        changed = np.flatnonzero(bits != copy.bits)
        indices, values = changed + copy.first, bits[changed]
        gain = hash_elements(values, indices) - hash_elements(copy.bits[changed], indices)
        copy.checksum = (copy.checksum + gain) % MODULUS
        copy.bits[changed] = values
        packed = indices.astype(f"<u{index_size(shard.shape)}")
        return Delta(Change(copy.dtype, len(changed), copy.checksum), packed.view(np.uint8), values.view(np.uint8))
