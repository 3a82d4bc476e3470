"""Handles small tensors of one kind together. An expert adapter has tens of thousands, and each call costs time."""

import collections
import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from moiety.push.tensors import Shard, copy_bytes, describe, describe_pair

_MOST_BYTES = 1 << 20
_kind_of = operator.attrgetter("dtype", "shape", "device", "layout")
_dtype_of = operator.attrgetter("dtype")


class Unlike(Exception):
    """A push cannot be taken to list the same tensors as an earlier one after all."""


@dataclass(slots=True)
class Bundle:
    """Whole tensors of `each` bytes, numbered in a row. It stands where flat bytes do."""

    members: list[Any]  # Flat NumPy bytes, or PyTorch tensors.
    each: int
    like: Any = None  # For PyTorch tensors: one whose type, shape and device they have.
    presumed: bool = False  # That has not been checked yet.

    def __len__(self) -> int:
        return len(self.members) * self.each

    def some(self, first: int, count: int) -> "Bundle":
        return replace(self, members=self.members[first : first + count])

    def joined(self) -> Any:
        """A copy of PyTorch tensors as flat bytes, on their device."""
        out = self.like.new_empty(len(self) // self.like.itemsize)
        self._stack(out)
        return out.view(sys.modules["torch"].uint8)

    def copy_to(self, target: memoryview) -> None:
        if self.like is None:
            for start, member in zip(range(0, len(target), self.each), self.members, strict=True):
                copy_bytes(member, target[start : start + self.each])
            return
        out = sys.modules["torch"].frombuffer(target, dtype=self.like.dtype)
        if self.like.is_cpu and out.data_ptr() % out.itemsize == 0:
            self._stack(out)
        else:
            copy_bytes(self.joined(), target)

    def _stack(self, out: Any) -> None:
        if self.presumed and not self._seem_alike():
            raise Unlike
        torch = sys.modules["torch"]
        try:
            with torch.no_grad():
                torch.stack(self.members, out=out.view(-1, *self.like.shape))
        except RuntimeError:
            if self.presumed:
                raise Unlike from None
            raise

    def _seem_alike(self) -> bool:
        """Stacking refuses members whose shapes, devices or layouts differ from each other."""
        return (
            set(map(type, self.members)) <= _plain_types()
            and set(map(_dtype_of, self.members)) == {self.like.dtype}
            and _kind_of(self.members[0]) == _kind_of(self.like)
        )


# Names, a shard that describes each of them, and their bytes.
Kind = tuple[list[str], Shard, Bundle]


class Sorting(NamedTuple):
    """How some pairs were sorted. It holds no tensor."""

    names: list[Any]
    groups: list[tuple[list[int], list[Any], Any]]  # For like tensors: their places, their names and their kind.


def sort(pairs: Iterable[Any], earlier: Sorting | None) -> tuple[list[Kind], list[Shard], Sorting]:
    """Returns the tensors that can be bundled, the rest, and the sorting.

    If that is `earlier`, the same tensors are presumed to be alike again, which is checked as they are copied.
    """
    if not (set(map(type, pairs)) <= {tuple, list} and set(map(len, pairs)) <= {2}):
        pairs = [(shard.name, shard) for shard in map(describe_pair, pairs)]
    names, values = [name for name, _ in pairs], [value for _, value in pairs]
    plain = _plain_types()

    def kind_at(at: int) -> Any:
        return _kind_of(values[at]) if type(values[at]) in plain and type(names[at]) is str else at

    if earlier and names == earlier.names and all(kind_at(places[0]) == kind for places, _, kind in earlier.groups):
        sorting = earlier
    else:
        by_kind: dict[Any, list[int]] = collections.defaultdict(list)
        for at in range(len(names)):
            by_kind[kind_at(at)].append(at)
        sorting = Sorting(names, [(places, [names[at] for at in places], kind) for kind, places in by_kind.items()])

    kinds: list[Kind] = []
    shards: list[Shard] = []
    for places, own, _ in sorting.groups:
        members = [values[at] for at in places]
        first = describe(own[0], members[0])
        if len(members) > 1 and _is_small(first):
            kinds.append((own, first, Bundle(members, len(first.data), members[0], sorting is earlier)))
        else:
            shards += [first, *map(describe, own[1:], members[1:])]
    arrays, rest = _bundle_arrays(shards)
    return kinds + arrays, rest, sorting


def _bundle_arrays(shards: list[Shard]) -> tuple[list[Kind], list[Shard]]:
    arrays: dict[Any, list[Shard]] = collections.defaultdict(list)
    rest = []
    for shard in shards:
        if shard.is_on_host and _is_small(shard):
            arrays[shard.dtype, shard.shape].append(shard)
        else:
            rest.append(shard)
    kinds = [
        ([shard.name for shard in alike], alike[0], Bundle([shard.data for shard in alike], len(alike[0].data)))
        for alike in arrays.values()
    ]
    return kinds, rest


def _plain_types() -> set[type]:
    torch = sys.modules.get("torch")
    return {torch.Tensor, torch.nn.Parameter} if torch else set()


def _is_small(shard: Shard) -> bool:
    return shard.box.sizes == shard.shape and math.prod(shard.shape) > 1 and len(shard.data) <= _MOST_BYTES
