"""Treats small tensors of one type and shape as a single shard, a bundle.

A model or an adapter with a tensor for each expert has tens of thousands of them, and a few microseconds of Python for
each, at every stage of a push, would take longer than copying them all.
"""

import collections
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moiety.push.tensors import FLOAT_TYPES, Shard, describe, plain_tensor_types, shared_tensor

_MAX_MEMBER_BYTES = 8 << 20  # A member is never split, so it must fit in a chunk.


@dataclass(slots=True)
class Bundle:
    """Whole tensors that are alike. It stands in for the flat bytes of all of them, one after the other."""

    members: list[Any]
    member_bytes: int

    def __len__(self) -> int:
        return len(self.members) * self.member_bytes

    def some(self, first: int, count: int) -> "Bundle":
        return Bundle(self.members[first : first + count], self.member_bytes)

    def copy_to(self, target: Any) -> None:
        """Fills flat bytes in one call, which leaves Python's interpreter lock free."""
        first = self.members[0]
        shape = (-1, *first.shape[1:])
        if isinstance(first, np.ndarray):
            np.concatenate(self.members, out=target.view(first.dtype).reshape(shape))
            return
        torch = sys.modules["torch"]
        out = shared_tensor(target).view(first.dtype).view(shape)
        with torch.no_grad():
            if out.device == first.device:
                torch.cat(self.members, out=out)
            else:
                out.copy_(torch.cat(self.members))


def device_of(data: Any) -> Any:
    """PyTorch's device for flat bytes or a `Bundle`, or None if they are in host memory."""
    tensor = data.members[0] if isinstance(data, Bundle) else data
    return None if isinstance(tensor, np.ndarray) or tensor.is_cpu else tensor.device


def describe_bundled(pairs: Iterable[tuple[str, Any]]) -> list[Shard]:
    """A shard for each bundle, and one for each tensor that fits none."""
    torch_kind = operator.attrgetter("dtype", "shape", "device", "layout")
    kind_of: dict[type, Any] = dict.fromkeys(plain_tensor_types(), torch_kind)
    kind_of[np.ndarray] = operator.attrgetter("dtype", "shape")
    kinds: dict[Any, tuple[list[str], list[Any]]] = collections.defaultdict(lambda: ([], []))
    shards = []
    for name, value in pairs:
        if (kind := kind_of.get(type(value))) and type(name) is str:
            names, members = kinds[kind(value)]
            names.append(name)
            members.append(value)
        else:
            shards.append(describe(name, value))
    for names, members in kinds.values():
        first = describe(names[0], members[0])
        fits = first.shape and first.dtype in FLOAT_TYPES and 0 < first.whole_bytes <= _MAX_MEMBER_BYTES
        if fits and len(members) > 1 and getattr(members[0].dtype, "isnative", True):
            shards.append(replace(first.holding(Bundle(members, first.whole_bytes)), more_names=names[1:]))
        else:
            shards += map(describe, names, members)
    return shards
