"""Merges what each trainer rank holds into one list of tensors, and says which bytes this rank sends."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from moiety.errors import Error
from moiety.push import bundles
from moiety.push.checksum import MODULUS
from moiety.push.delta import Change, Delta, index_size
from moiety.push.tensors import ITEM_SIZES, Box, Runs, Shape, Shard
from moiety.v1 import weights_pb2


class Offer(NamedTuple):
    """What a rank tells the others about a shard."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    change: Change | None


Offered = dict[str, dict[int, Offer]]  # By tensor and rank.


class Part(NamedTuple):
    """Flat bytes, and where they go in what the engine receives for a tensor; or a `Bundle` that starts with it."""

    tensor: int  # Within the manifest.
    runs: list[Runs]
    data: Any


class Manifest(NamedTuple):
    specs: list[weights_pb2.TensorSpec]
    parts: list[Part]
    owned: list[tuple[int, Shard]]  # For a baseline: the shards that fall to this rank, with their tensors.


class Bundled(NamedTuple):
    listing: list[tuple[list[str], str, Shape]]  # Names, with their type and shape.
    parts: list[Part]
    same_as: str  # The id of a committed push of that listing, or empty.
    sorting: bundles.Sorting

    def specs(self) -> list[weights_pb2.TensorSpec]:
        return [
            weights_pb2.TensorSpec(name=names[0], more_names=names[1:], dtype=dtype, shape=shape)
            for names, dtype, shape in self.listing
        ]


def offer(shard: Shard, delta: Delta | None) -> Offer:
    return Offer(shard.name, shard.dtype, shard.shape, shard.box, delta.change if delta else None)


def alone(shards: list[Shard]) -> Manifest:
    """A faster `merge` for one rank without deltas."""
    for shard in shards:
        if shard.box.sizes != shard.shape:
            _require_whole(offer(shard, None), [shard.box])
    return Manifest(
        [weights_pb2.TensorSpec(name=shard.name, dtype=shard.dtype, shape=shard.shape) for shard in shards],
        [Part(at, [Runs(0, len(shard.data))], shard.data) for at, shard in enumerate(shards) if len(shard.data)],
        [],
    )


class Bundler:
    """Faster still, for adapters. A trainer sends the same names at every step, and the engine remembers them.

    Only a result with `same_as` may rest on presumed shapes, so those are never listed. Any thread may call.
    """

    def __init__(self) -> None:
        # A listing, the push that declared it, and its sorting. They are read and replaced together.
        self._committed: tuple[Any, str, bundles.Sorting | None] = (None, "", None)

    def bundle(self, pairs: Iterable[Any]) -> Bundled:
        listing, push_id, sorting = self._committed
        bundled = _bundle(pairs, sorting)
        if bundled.listing == listing:
            return bundled._replace(same_as=push_id)
        return _bundle(pairs, None) if bundled.sorting is sorting else bundled

    def remember(self, bundled: Bundled, push_id: str) -> None:
        """After the commit."""
        self._committed = bundled.listing, bundled.same_as or push_id, bundled.sorting


def _bundle(pairs: Iterable[Any], earlier: bundles.Sorting | None) -> Bundled:
    kinds, rest, sorting = bundles.sort(pairs, earlier)
    singles, tensor = alone(rest), len(rest)
    listing = [([shard.name], shard.dtype, shard.shape) for shard in rest]
    for names, like, bundle in kinds:
        listing.append((names, like.dtype, like.shape))
        singles.parts.append(Part(tensor, [], bundle))
        tensor += len(names)
    return Bundled(listing, singles.parts, "", sorting)


def merge(offers: list[list[Offer]], rank: int, mine: list[tuple[Shard, Delta | None]], earlier: Offered) -> Manifest:
    """Of several ranks that hold the same block of a tensor, the lowest sends it.

    Tensors of `earlier` batches have been sent whole, and are left out. This batch is added to those.
    """
    held = {shard.name: (shard, delta) for shard, delta in mine}
    manifest = Manifest([], [], [])
    for tensor, holders in enumerate(_new_tensors(offers, earlier)):
        first = next(iter(holders.values()))
        owners: dict[Box, int] = {}
        for holder, entry in holders.items():
            if all(entry.box.sizes):
                owners.setdefault(entry.box, holder)
        _require_whole(first, list(owners))
        senders = [owners[box] for box in sorted(owners)]
        changes = _worthwhile(first, [holders[sender].change for sender in senders])
        manifest.specs.append(_spec(first, changes))
        if rank in senders:
            shard, delta = held[first.name]
            manifest.owned.append((tensor, shard))
            if changes and delta:
                manifest.parts.extend(_delta_parts(tensor, shard.shape, delta, changes, senders.index(rank)))
            else:
                manifest.parts.append(Part(tensor, shard.runs(ITEM_SIZES[shard.dtype]), shard.data))
    return manifest


def _new_tensors(offers: list[list[Offer]], tensors: Offered) -> list[dict[int, Offer]]:
    new = []
    for rank, entries in enumerate(offers):
        for entry in entries:
            holders = tensors.setdefault(entry.name, {})
            if rank in holders:
                raise Error(f"tensor {entry.name!r} is a duplicate: it was given already")
            first = next(iter(holders.values()), entry)
            if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                raise Error(
                    f"tensor {entry.name!r} is {entry.dtype} {list(entry.shape)} on trainer rank {rank}, "
                    f"but {first.dtype} {list(first.shape)} on another"
                )
            if not holders:
                new.append(holders)
            holders[rank] = entry
    return new


def _require_whole(tensor: Offer, boxes: list[Box]) -> None:
    held, elements = sum(math.prod(box.sizes) for box in boxes), math.prod(tensor.shape)
    if held < elements:
        raise Error(
            f"only {held} of the {elements} elements of {tensor.name!r} are here; "
            "call this on every rank that has a shard, with their process group as group=, "
            "and from iterators that yield the shards of a tensor at the same point"
        )


def _worthwhile(tensor: Offer, offered: list[Change | None]) -> list[Change]:
    """All senders' changes, or none if a sender has none or the whole tensor is smaller."""
    changes = [change for change in offered if change]
    size = sum(change.changed * (index_size(tensor.shape) + ITEM_SIZES[change.dtype]) for change in changes)
    smaller = size < math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]
    return changes if smaller and len(changes) == len(offered) else []


def _spec(tensor: Offer, changes: list[Change]) -> weights_pb2.TensorSpec:
    if not changes:
        return weights_pb2.TensorSpec(name=tensor.name, dtype=tensor.dtype, shape=tensor.shape)
    delta = weights_pb2.TensorDelta(
        changed=sum(change.changed for change in changes), checksum=sum(change.checksum for change in changes) % MODULUS
    )
    return weights_pb2.TensorSpec(name=tensor.name, dtype=changes[0].dtype, shape=tensor.shape, delta=delta)


def _delta_parts(tensor: int, shape: Shape, delta: Delta, changes: list[Change], position: int) -> list[Part]:
    if delta.change.changed == 0:
        return []
    before = sum(change.changed for change in changes[:position])
    values = sum(change.changed for change in changes) * index_size(shape) + before * ITEM_SIZES[delta.change.dtype]
    return [
        Part(tensor, [Runs(before * index_size(shape), len(delta.indices))], delta.indices),
        Part(tensor, [Runs(values, len(delta.values))], delta.values),
    ]
