"""Chooses an engine for each prompt: the one that has its prefix cached, or else the least loaded."""

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from moiety.pool.member import Member

_Hashes = NDArray[np.uint64]

_REMEMBERED_PREFIXES = 1 << 17
# In a later turn, a chat template may spell the last tokens of a prompt otherwise, as when it drops "<think>".
_UNSTABLE_TOKENS = 8


class Work(NamedTuple):
    """Some samples of one prompt."""

    token_ids: Sequence[int]
    cache_key: str  # Prompts can share cached pages only if this is equal.
    samples: int
    candidates: list[Member]


class _Seen(NamedTuple):
    """Where an earlier prompt went."""

    engine: Member
    min_length: int  # A later prompt with this prefix goes to the engine only if it is at least this long.


class Router:
    """Thread-safe. An engine's occupancy is its unfinished samples, over the number that it can run at once.

    A prompt follows an earlier one that it repeats or continues. Merely sharing a beginning does not count: every
    engine soon has a system prompt cached, and following it would send everything to one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: collections.Counter[Member] = collections.Counter()
        self._seen: collections.OrderedDict[int, _Seen] = collections.OrderedDict()  # By prefix hash, oldest first.

    def assign(self, works: list[Work]) -> list[Member]:
        """An engine for each, and the same for equal prompts. Call `release` as their samples end."""
        alike: dict[int, list[int]] = collections.defaultdict(list)
        hashes = [_prefix_hashes(work) for work in works]
        for number, prefixes in enumerate(hashes):
            alike[prefixes.item(-1)].append(number)
        sizes = {numbers[0]: sum(works[each].samples for each in numbers) for numbers in alike.values()}
        with self._lock:
            chosen = {first: home for first in sizes if (home := self._home(works[first], hashes[first]))}
            followers = list(chosen)
            for first in [*followers, *sorted(sizes.keys() - chosen.keys(), key=lambda first: -sizes[first])]:
                chosen[first] = chosen.get(first) or self._least_loaded(works[first], hashes[first])
                self._samples[chosen[first]] += sizes[first]
            for first in reversed(followers):  # A prefill costs less than waiting for an engine that is far busier.
                home, other = chosen[first], self._least_loaded(works[first], hashes[first])
                if self._occupancy(home, -sizes[first]) > 1.5 * self._occupancy(other) + 0.5:
                    self._samples.update({home: -sizes[first], other: sizes[first]})
                    chosen[first] = other
            for first, engine in chosen.items():
                self._remember(hashes[first], engine)
        return [chosen[alike[prefixes.item(-1)][0]] for prefixes in hashes]

    def release(self, engine: Member, samples: int) -> None:
        with self._lock:
            self._samples[engine] -= samples

    def _occupancy(self, engine: Member, more: int = 0) -> float:
        return (self._samples[engine] + more) / engine.max_running

    def _least_loaded(self, work: Work, prefixes: _Hashes) -> Member:
        """Ties go by the prompt's hash, so that the pools of several processes do not all start with one engine."""
        return min(
            work.candidates,
            key=lambda e: (self._occupancy(e), xxhash.xxh3_64_intdigest(e.address.encode(), prefixes.item(-1))),
        )

    def _home(self, work: Work, prefixes: _Hashes) -> Member | None:
        """The engine that had the longest earlier prompt which this one repeats or continues."""
        for prefix in filter(self._seen.__contains__, reversed(prefixes.tolist())):
            seen = self._seen[prefix]
            if len(prefixes) >= seen.min_length and seen.engine in work.candidates:
                return seen.engine
        return None

    def _remember(self, prefixes: _Hashes, engine: Member) -> None:
        marks = {prefixes.item(-1): _Seen(engine, 0)}
        if len(prefixes) > 2 * _UNSTABLE_TOKENS:
            marks[prefixes.item(-1 - _UNSTABLE_TOKENS)] = _Seen(engine, len(prefixes) + _UNSTABLE_TOKENS)
        for prefix, seen in marks.items():
            self._seen[prefix] = seen
            self._seen.move_to_end(prefix)
        while len(self._seen) > _REMEMBERED_PREFIXES:
            self._seen.popitem(last=False)


def _prefix_hashes(work: Work) -> _Hashes:
    """One for each prefix, from the empty one on: the sum of its tokens, each times its position's random number."""
    tokens = np.fromiter(work.token_ids, np.int64, len(work.token_ids)).view(np.uint64) + np.uint64(1)
    start = np.array([xxhash.xxh3_64_intdigest(work.cache_key.encode())], np.uint64)
    hashes: _Hashes = np.concatenate([start, tokens * np.random.PCG64(0).random_raw(len(tokens))]).cumsum()
    return hashes
