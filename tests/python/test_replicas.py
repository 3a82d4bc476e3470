"""The comparison of trainer ranks' copies, with the other rank's answers made up."""

import dataclasses

import pytest
import torch

import moiety
from moiety.push import replicas
from moiety.push.tensors import Box, describe
from moiety.trainer.group import Group


class Pair(Group):
    """Rank 0, to which rank 1 reports `theirs`."""

    def __init__(self):
        super().__init__(None)
        self.theirs, self.mine = {}, {}

    def gather(self, value):
        [self.mine] = super().gather(value)
        return [self.mine, self.theirs]


def digest_on_gpu(data):
    group, shard = Pair(), dataclasses.replace(describe("w", data), from_gpu=True)
    replicas.Replicas(group).compare([shard], {"w": {0: shard}}, streamed=True)
    return group.mine["w", shard.box]


@pytest.mark.parametrize("size", [1, 3, 64, 67, 256, 1001])
def test_every_byte_counts_wherever_the_tensor_starts(size, monkeypatch):
    monkeypatch.setattr(replicas, "_KEYS", 16)
    monkeypatch.setattr(replicas, "_BYTES_AT_ONCE", 256)
    data = torch.randint(256, (size + 1,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))[1:]
    assert digest_on_gpu(data) == digest_on_gpu(data.clone())
    flipped = [data ^ (torch.arange(size) == at).to(torch.uint8) << 7 for at in range(size)]
    assert len({digest_on_gpu(each) for each in (data, *flipped)}) == size + 1


def test_a_shard_is_not_hashed_unless_it_has_a_copy_and_a_late_copy_is_refused():
    group, box = Pair(), Box((0,), (2,))
    shard, compared = dataclasses.replace(describe("w", torch.ones(2)), shape=(4,), box=box), replicas.Replicas(group)
    compared.compare([shard], {"w": {0: shard}}, streamed=True)
    assert group.mine == {}
    group.theirs = {("w", box): 1}
    compared.compare([], {"w": {0: shard, 1: shard}}, streamed=True)
    with pytest.raises(moiety.Error, match="rank 1 yields its copy of a shard of 'w' after"):
        group.gather(None)
