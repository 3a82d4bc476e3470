"""One of two trainer ranks, for test_pool_faults.py: RANK RENDEZVOUS_FILE MODEL SECOND_ENGINES_PID ADDRESS ADDRESS."""

import os
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import moiety
from moiety.push import checksum, plan


def main(rank, rendezvous, folder, pid, *addresses):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh, group = init_device_mesh("cpu", (2,)), distributed.group.WORLD
    plan.BATCH_BYTES = 100_000
    files = sorted(Path(folder).glob("*.safetensors"))
    whole = {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}
    shards = {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in whole.items()}

    with (
        moiety.Pool(addresses[group.rank() :]) as other,
        pytest.raises(moiety.Error, match="pools of the same engines"),
    ):
        other.push_weights(shards, group=group)

    pool = moiety.Pool(addresses[:: -1 if group.rank() else 1])
    assert pool.push_weights(((name, 2 * shard) for name, shard in shards.items()), group=group, delta=True) == 1
    assert pool.checksums() == {name: checksum(2 * tensor, "F32") for name, tensor in whole.items()}
    assert [engine.left_out for engine in pool.engines()] == ["", ""]
    distributed.barrier()

    def pairs():
        for number, pair in enumerate(shards.items()):
            if number == len(shards) // 2 and group.rank() == 1:
                os.kill(int(pid), signal.SIGKILL)
            yield pair

    assert pool.push_weights(pairs(), group=group, delta=True) == 2
    assert {sample.versions[0].base for sample in pool.generate([[1], [2], [3]], max_tokens=1)} == {2}
    assert [engine.address for engine in pool.engines() if engine.left_out] == [addresses[1]]
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
