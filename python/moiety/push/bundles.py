"""Handles small tensors of one kind together. An expert adapter has tens of thousands, and each call costs time."""

import collections
import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from moiety.push.tensors import Shard, copy_bytes, describe, describe_pair

_MOST_BYTES = 1 << 20
_kind_of = operator.attrgetter("dtype", "shape", "device", "layout")


@dataclass(slots=True)
class Bundle:
    """Whole tensors of `each` bytes, numbered in a row. It stands where flat bytes do."""

    members: list[Any]  # Flat NumPy bytes, or PyTorch tensors of one type, shape and device.
    each: int
    joins: bool  # They are PyTorch's.

    def __len__(self) -> int:
        return len(self.members) * self.each

    def some(self, first: int, count: int) -> "Bundle":
        return Bundle(self.members[first : first + count], self.each, self.joins)

    def joined(self) -> Any:
        """A copy of PyTorch tensors as flat bytes, on their device."""
        torch = sys.modules["torch"]
        with torch.no_grad():
            return torch.cat(self.members).contiguous().view(-1).view(torch.uint8)

    def copy_to(self, target: memoryview) -> None:
        if self.joins:
            data = self.joined()
            copy_bytes(data.numpy() if data.is_cpu else data, target)
        else:
            for start, member in zip(range(0, len(target), self.each), self.members, strict=True):
                copy_bytes(member, target[start : start + self.each])


# Names, a shard that describes each of them, and their bytes.
Kind = tuple[list[str], Shard, Bundle]


def sort(pairs: Iterable[Any]) -> tuple[list[Kind], list[Shard]]:
    """Returns the tensors that can be bundled, and the rest."""
    torch = sys.modules.get("torch")
    plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
    tensors: dict[Any, tuple[list[str], list[Any]]] = collections.defaultdict(lambda: ([], []))
    shards: list[Shard] = []
    for pair in pairs:
        if type(pair) is tuple and len(pair) == 2 and type(pair[1]) in plain and type(pair[0]) is str:
            names, members = tensors[_kind_of(pair[1])]
            names.append(pair[0])
            members.append(pair[1])
        else:
            shards.append(describe_pair(pair))

    kinds: list[Kind] = []
    for names, members in tensors.values():
        first = describe(names[0], members[0])
        if _is_small(first):
            kinds.append((names, first, Bundle(members, len(first.data), joins=True)))
        else:
            shards += [first, *map(describe, names[1:], members[1:])]

    arrays: dict[Any, list[Shard]] = collections.defaultdict(list)
    rest = []
    for shard in shards:
        if shard.is_on_host and _is_small(shard):
            arrays[shard.dtype, shard.shape].append(shard)
        else:
            rest.append(shard)
    for alike in arrays.values():
        bundle = Bundle([shard.data for shard in alike], len(alike[0].data), joins=False)
        kinds.append(([shard.name for shard in alike], alike[0], bundle))
    return kinds, rest


def _is_small(shard: Shard) -> bool:
    return shard.box.sizes == shard.shape and math.prod(shard.shape) > 1 and len(shard.data) <= _MOST_BYTES
