"""Cuts the collections of a group's ranks into the same batches, whatever each holds and in whatever order."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from moiety.push.group import Group
from moiety.push.tensors import is_pair, whole_bytes


class Batch(NamedTuple):
    items: list[Any]  # This rank's.
    size: int  # Of the whole tensors of all ranks.


def plan(group: Group, pairs: Iterable[Any], limit: int) -> list[Batch]:
    """Collective; at least one batch. It reads no values, since that may copy or gather a tensor."""
    mine: dict[str, list[Any]] = collections.defaultdict(list)

    def listing() -> list[tuple[str, int]]:
        for item in pairs:  # What is no named tensor is refused with its batch.
            mine[item[0] if is_pair(item) and isinstance(item[0], str) else ""].append(item)
        return [(name, whole_bytes(items[0][1]) if name else 0) for name, items in mine.items()]

    # The ranks take turns, so that pipeline stages all have something to send in each batch.
    turns = itertools.zip_longest(*(listed or () for listed in group.gather(group.attempt(listing))))
    sizes = dict(entry for turn in turns for entry in turn if entry)
    batches: list[Batch] = []
    items: list[Any] = []
    size = 0
    for name, each in sizes.items():
        if size >= limit:
            batches.append(Batch(items, size))
            items, size = [], 0
        items += mine.get(name, ())
        size += each
    return [*batches, Batch(items, size)]
