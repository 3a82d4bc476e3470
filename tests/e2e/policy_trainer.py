"""One of two trainer ranks, for test_policy_base.py: RENDEZVOUS_FILE RANK ADDRESS MODEL."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import moiety
from rig.adapters import random_peft_model
from rig.models import load_model


def main(rendezvous, rank, address, folder):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh, group, client = init_device_mesh("cpu", (2,)), distributed.group.WORLD, moiety.Client(address)
    for placement in (None, lambda parameter: Shard(parameter.ndim - 1)):
        model = random_peft_model(load_model(folder), ("attention", "experts"), rank=2)
        fully_shard(model, mesh=mesh, shard_placement_fn=placement)
        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("a tensor was gathered")):
            client.push_adapter("policy", model, group=group)
            for end in ("model.norm.weight", "embed_tokens.weight", "down_proj"):
                name, tensor = next(pair for pair in model.state_dict().items() if pair[0].endswith(end))
                sign = (1, -1)[group.rank()]
                with torch.no_grad():
                    tensor.to_local().mul_(sign)
                    with pytest.raises(moiety.Error, match=f"1 of .* tensors.*{name}"):
                        client.push_adapter("policy", model, group=group)
                    tensor.to_local().mul_(sign)
            client.push_adapter("policy", model, group=group)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
