"""One of four trainer ranks on a 2 x 2 mesh, for test_push_group.py: RANK RENDEZVOUS_FILE ADDRESS MODEL."""

import itertools
import random
import sys
import weakref

import numpy as np
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import moiety
from moiety.push import plan
from moiety.trainer import dtensor
from rig.models import load_model


class Gathered:
    """Counts the bytes of `full_tensor`'s results that are alive."""

    def __init__(self):
        self.alive = self.peak = 0
        gather = DTensor.full_tensor
        DTensor.full_tensor = lambda tensor: self.watch(gather(tensor))

    def watch(self, whole):
        self.add(whole.nbytes)
        weakref.finalize(whole.untyped_storage(), self.add, -whole.nbytes)
        return whole

    def add(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


def check_indices_against_pytorch(mesh):
    rng = random.Random(0)
    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    for placements in list(itertools.product(kinds, repeat=2)) * 4:
        shape = rng.randint(1, 13), rng.randint(1, 13)
        whole = torch.arange(shape[0] * shape[1]).view(shape)
        tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        indices = dtensor.local_indices(tensor)
        assert whole.numpy()[np.ix_(*indices)].ravel().tolist() == tensor.to_local().flatten().tolist()
        assert not dtensor.holds_blocks(tensor) or all((np.diff(along) == 1).all() for along in indices)


def shard(model, mesh):
    styles = {f"self_attn.{side}_proj": ColwiseParallel() for side in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    parallelize_module(model, mesh["inner"], {"lm_head": ColwiseParallel()})  # Its rows do not divide evenly.
    for layer in model.model.layers:
        parallelize_module(layer, mesh["inner"], styles)
        for name, experts in list(layer.mlp.experts.named_parameters()):
            setattr(layer.mlp.experts, name, torch.nn.Parameter(distribute_tensor(experts, mesh["inner"], [Shard(0)])))
        fully_shard(layer, mesh=mesh["fsdp"])
    return fully_shard(model, mesh=mesh["fsdp"])


def main(rank, rendezvous, address, folder):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "inner"))
    group, client = distributed.group.WORLD, moiety.Client(address)
    check_indices_against_pytorch(mesh)

    whole = load_model(folder).state_dict()
    state = shard(load_model(folder), mesh).state_dict()
    assert sum(isinstance(tensor.placements[0], _StridedShard) for tensor in state.values()) > 10
    zeros = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    terms = zeros if mesh.get_coordinate()[0] else whole
    summed = {name: DTensor.from_local(term, mesh, [Partial(), Replicate()]) for name, term in terms.items()}
    client.push_weights(whole, group=group)
    sums, gathered, plan.BATCH_BYTES = client.checksums(), Gathered(), 10_000

    sizes = sorted(tensor.nbytes for tensor in whole.values())
    two_batches = 2 * (plan.BATCH_BYTES + sizes[-1])
    assert two_batches < 0.75 * sum(sizes)
    for source, most in [(state, whole["lm_head.weight"].nbytes), (summed, two_batches)]:
        for in_place in (True, False):
            client.push_weights(zeros, group=group)
            gathered.peak = 0
            client.push_weights(source, group=group, in_place=in_place)
            assert client.checksums() == sums
            assert gathered.peak <= most and gathered.alive == 0
    assert gathered.peak > 0
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
