"""Makes sure that trainer ranks which hold the same block of a tensor hold the same values, since only one sends it."""

import functools
import sys
from typing import Any

import grpc
import numpy as np

from moiety.errors import Error
from moiety.push.tensors import Box, Shard, digest, shared_tensor, whole_box
from moiety.trainer.group import Group

_KEYS = 1 << 20
_BYTES_AT_ONCE = 64 << 20  # The products take twice as much memory.


class Replicas:
    """Lasts for one push."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._digests: dict[tuple[str, Box], tuple[int, int]] = {}  # Of each block: its first holder and hash.
        self._unhashed: set[tuple[str, Box]] = set()  # The blocks that this rank has held alone so far.
        self._keys = functools.cache(_keys)

    def compare(self, shards: list[Shard], offers: dict[str, dict[int, Shard]], streamed: bool) -> None:
        """Collective, for this rank's shards of a batch. `offers` has all so far, by tensor and trainer rank."""
        mine = self._group.attempt(lambda: self._hash_replicated(shards, offers, streamed))
        for rank, digests in enumerate(self._group.gather(mine or {})):
            for block, found in digests.items():
                first, expected = self._digests.setdefault(block, (rank, found))
                if found != expected:
                    raise Error(
                        f"trainer ranks {first} and {rank} hold different values of {block[0]!r}; synchronise the "
                        "replicas, or give that tensor on the one rank whose values count",
                        grpc.StatusCode.FAILED_PRECONDITION,
                    )
                if block in self._unhashed:
                    message = f"trainer rank {rank} yields its copy of a shard of {block[0]!r} after that was sent"
                    self._group.fail(Error(f"{message}; yield the shards of a tensor at the same point"))

    def _hash_replicated(
        self, shards: list[Shard], offers: dict[str, dict[int, Shard]], streamed: bool
    ) -> dict[tuple[str, Box], int]:
        digests = {}
        for shard in shards:
            if shard.collective or not all(shard.box.sizes):
                continue
            copies = [offer for offer in offers[shard.name].values() if offer.box == shard.box]
            # A later batch may bring another copy of a whole tensor. Shards must meet in one batch.
            if len(copies) > 1 or (streamed and shard.box == whole_box(shard.shape)):
                digests[shard.name, shard.box] = (self._gpu_digest if copies[0].from_gpu else digest)(shard.read())
            else:
                self._unhashed.add((shard.name, shard.box))
        return digests

    def _gpu_digest(self, data: Any) -> int:
        """A hash of flat bytes that PyTorch computes where they are, and alike on every device.

        It adds up 32-bit words times random 64-bit keys, so two sums of different words agree once in 2**32 at most.
        """
        torch, sums = sys.modules["torch"], []
        for piece in shared_tensor(data).split(_BYTES_AT_ONCE):
            row = min(len(piece) + -len(piece) % 4, 4 * _KEYS)
            if len(piece) % row or piece.storage_offset() % 4:
                piece = torch.cat([piece, piece.new_zeros(-len(piece) % row)])
            sums.append((piece.view(torch.int32).view(-1, row // 4) * self._keys(piece.device)[: row // 4]).sum(1))
        return digest(torch.cat(sums).view(torch.uint8))


def _keys(device: Any) -> Any:
    return shared_tensor(np.random.PCG64(0).random_raw(_KEYS).view(np.int64)).to(device)
