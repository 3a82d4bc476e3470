"""Merges what the trainer ranks hold into one list of tensors, cuts it into batches, and says who sends what.

A process that pushes alone is a group of one. Planning reads values only to copy what an iterator yields and to
compare replicas, so it never gathers a collection's DTensors.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import grpc
import numpy as np

from moiety.errors import Error
from moiety.push.bundles import describe_bundled
from moiety.push.group import Group
from moiety.push.sources import Source
from moiety.push.tensors import Box, Shard, describe, digest, to_host, wait_for
from moiety.v1 import weights_pb2

BATCH_BYTES = 512 << 20  # For tensors that are copied, gathered or read from a file, and for a push in place.
FLUSH_BYTES = 8 << 30  # For other base weights. The engine holds about this much before it converts them.


class Entry(NamedTuple):
    """One tensor of the push, or one bundle."""

    offer: Shard  # As some trainer rank described it.
    senders: list[int]  # A trainer rank for each distinct block, in the order of the blocks.
    shard: Shard | None  # What this rank holds of it.

    def spec(self) -> dict[str, Any]:
        offer = self.offer
        return dict(name=offer.name, dtype=offer.dtype, shape=offer.shape, more_names=offer.more_names)


class Batch(NamedTuple):
    entries: list[Entry]
    is_last: bool


class Planner:
    """Every rank of the group makes one, and all get the same batches. Its calls are collective."""

    def __init__(self, group: Group, source: Source, request: weights_pb2.BeginPushRequest, copy_on_gpu: bool) -> None:
        self._group = group
        self._source = source
        self._is_adapter = request.HasField("adapter")
        self._in_place = request.base.in_place
        self._copy_on_gpu = copy_on_gpu
        self._offers: dict[str, dict[int, Shard]] = {}  # By tensor and trainer rank.
        self._digests: dict[tuple[str, Box], tuple[int, int]] = {}  # Of each block: its first holder and hash.
        self.streamed = any(group.gather(source.lazy))  # Then later batches are not known in advance.

    def batches(self) -> Iterator[Batch]:
        """At least one."""
        if self.streamed:
            pairs, is_last = iter(self._source), False
            while not is_last:
                entries, is_last = self._merge(*self._take(pairs))
                yield Batch(entries, is_last)
            return
        entries, _ = self._merge(self._group.attempt(self._describe_all) or [], exhausted=True)
        limit = BATCH_BYTES if self._in_place or any(entry.offer.allocates for entry in entries) else FLUSH_BYTES
        first, size = 0, 0
        for at, entry in enumerate(entries):
            if size >= limit and not self._is_adapter:  # The engine reuses memory for an adapter that comes at once.
                yield Batch(entries[first:at], is_last=False)
                first, size = at, 0
            size += entry.offer.whole_bytes
        yield Batch(entries[first:], is_last=True)

    def _describe_all(self) -> list[Shard]:
        if self._is_adapter and self._group.size == 1:  # Ranks of a group might not form the same bundles.
            return describe_bundled(self._source)
        return list(itertools.starmap(describe, self._source))

    def _take(self, pairs: Iterator[tuple[str, Any]]) -> tuple[list[Shard], bool]:
        """Copies a batch, and says whether it was the last.

        It stops at the same tensor on every rank, even after an error, since the iterator may run collectives.
        """
        shards: list[Shard] = []
        size = 0
        while size < BATCH_BYTES:
            try:
                name, value = next(pairs)
            except StopIteration:
                return shards, True
            except Exception as error:
                self._group.fail(error)
                break
            size += _whole_bytes(value)
            if shard := self._group.insist(functools.partial(self._copy, name, value)):
                shards.append(shard)
        return shards, False

    def _copy(self, name: str, value: Any) -> Shard:
        shard = describe(name, value)
        data = shard.read()
        if isinstance(data, np.ndarray):
            data = data.copy()
        else:
            data = data.clone() if self._copy_on_gpu else to_host(data)
            wait_for(data)
        return shard.holding(data)

    def _merge(self, shards: list[Shard], exhausted: bool) -> tuple[list[Entry], bool]:
        """The tensors that no earlier batch had, and whether all ranks are exhausted."""
        mine = [replace(shard, read=bytes) for shard in shards]  # An offer is a shard without its values.
        offers, ends = zip(*self._group.gather((mine, exhausted)), strict=True)
        held, known = {shard.name: shard for shard in shards}, len(self._offers)
        # The ranks take turns, so that all pipeline stages have something to send in each batch.
        for turn in itertools.zip_longest(*offers):
            for rank, offer in enumerate(turn):
                if offer:
                    self._add(rank, offer)
        new = itertools.islice(self._offers.items(), known, None)
        entries = [_assign(holders, held.get(name)) for name, holders in new]
        if self._group.size > 1:
            self._compare_replicas(shards)
        return entries, all(ends)

    def _add(self, rank: int, offer: Shard) -> None:
        holders = self._offers.setdefault(offer.name, {})
        if rank in holders:
            raise Error(f"tensor {offer.name!r} is a duplicate: it was given already")
        other = next(iter(holders.values()), offer)
        if (other.dtype, other.shape) != (offer.dtype, offer.shape):
            raise Error(
                f"tensor {offer.name!r} is {offer.dtype} {list(offer.shape)} on trainer rank {rank}, "
                f"but {other.dtype} {list(other.shape)} on another"
            )
        holders[rank] = offer

    def _compare_replicas(self, shards: list[Shard]) -> None:
        """Only one of the ranks that hold a block sends it, so they must all hold the same values."""

        def is_replicated(shard: Shard) -> bool:
            copies = sum(offer.box == shard.box for offer in self._offers[shard.name].values())
            return not shard.collective and (copies > 1 or self.streamed)  # A later batch may bring another copy.

        mine = self._group.attempt(lambda: {(s.name, s.box): digest(s.read()) for s in shards if is_replicated(s)})
        for rank, digests in enumerate(self._group.gather(mine or {})):
            for block, found in digests.items():
                first, expected = self._digests.setdefault(block, (rank, found))
                if found != expected:
                    raise Error(
                        f"trainer ranks {first} and {rank} hold different values of {block[0]!r}; synchronise the "
                        "replicas, or give that tensor on the one rank whose values count",
                        grpc.StatusCode.FAILED_PRECONDITION,
                    )


def _assign(holders: dict[int, Shard], shard: Shard | None) -> Entry:
    """Of several ranks that hold the same block, the lowest sends it."""
    senders: dict[Box, int] = {}
    for rank in sorted(holders):
        if all(holders[rank].box.sizes):
            senders.setdefault(holders[rank].box, rank)
    offer = next((offer for offer in holders.values() if offer.allocates), holders[min(holders)])
    held, elements = sum(math.prod(box.sizes) for box in senders), math.prod(offer.shape)
    if held < elements:
        raise Error(
            f"only {held} of the {elements} elements of {offer.name!r} are here; "
            "call this on every rank that has a shard, with their process group as group=, "
            "and from iterators that yield the shards of a tensor at the same point"
        )
    return Entry(offer, [senders[box] for box in sorted(senders)], shard)


def _whole_bytes(value: Any) -> int:
    """The size of the whole tensor, on which all ranks agree even if one cannot read it; 0 for what is no tensor."""
    if isinstance(value, Shard):
        return value.whole_bytes
    return int(math.prod(getattr(value, "shape", (0,))) * getattr(getattr(value, "dtype", None), "itemsize", 0))
