"""Treats small tensors of one type and shape as a single shard.

An expert adapter has tens of thousands of tensors, and a few microseconds of Python for each would take longer than
copying them all.
"""

import collections
import functools
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moiety.push.tensors import FLOAT_TYPES, Shard, describe, plain_tensor_types, shared_tensor, wait_for

_MAX_MEMBER_BYTES = 1 << 20


@dataclass(slots=True)
class Bundle:
    """Whole tensors that are alike. It stands in for the flat bytes of all of them, one after the other."""

    members: list[Any]
    member_bytes: int

    def __len__(self) -> int:
        return len(self.members) * self.member_bytes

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
            read = functools.partial(_read, Bundle(members, first.whole_bytes))
            shards.append(replace(first, read=read, more_names=names[1:]))
        else:
            shards += map(describe, names, members)
    return shards


def _read(bundle: Bundle) -> Bundle:
    wait_for(bundle.members[0])
    return bundle
