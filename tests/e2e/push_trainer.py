"""One of two FSDP2 trainer ranks, for test_push_group.py: RANK RENDEZVOUS_FILE ADDRESS MODEL DEVICE."""

import dataclasses
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import moiety
import moiety.trl
from moiety.push import plan, transports
from moiety.push.tensors import Box, describe
from pretend_gpu import pretend_to_have_a_gpu
from rig.adapters import random_peft_model
from rig.engine import serve
from rig.models import load_model
from rig.oracle import CPU_TOLERANCE

NORM = "model.norm.weight"
PROMPT = list(range(5, 25))
ROLLOUT = dict(prompt_ids=[PROMPT[:1]], completion_ids=[PROMPT[1:]])


def shard(model, mesh):
    layers = next(module for name, module in model.named_modules() if name.endswith(".layers"))
    layers[1] = checkpoint_wrapper(layers[1])
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def push_faults(client, state, group):
    with pytest.raises(moiety.Error, match="group="):
        client.push_weights(state)

    spoiled = state | {NORM: state[NORM].clone()}
    if group.rank() == 1:
        spoiled[NORM].to_local()[0] = float("nan")
    with pytest.raises(moiety.Error, match="NaN"):
        client.push_weights(spoiled, group=group, transport="shared_memory")

    def gathered(bad):
        """Its collectives hang unless both ranks drain it."""
        yield bad
        for name, tensor in state.items():
            yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    with pytest.raises(moiety.Error, match="unknown tensor"):
        client.push_weights(gathered(("stray.weight", torch.ones(3))), group=group)
    bad_on_one = ("a", torch.ones(3, device=("cpu", "meta")[group.rank()]))
    summed = ("b", DTensor.from_local(torch.ones(3), state[NORM].device_mesh, [Partial()]))
    for source, in_place in [
        (gathered(bad_on_one), False),
        ([bad_on_one, summed], False),
        ([bad_on_one, summed], True),
    ]:
        with pytest.raises(moiety.Error, match="meta device"):
            client.push_weights(source, group=group, in_place=in_place)
    with pytest.raises(moiety.Error, match="running must be"):
        client.push_weights(state, running=("keep", "go on")[group.rank()], group=group)
    with pytest.raises(moiety.Error, match="same options"):
        client.push_weights(state, version=group.rank(), group=group)


def push_diverged_replicas(client, whole, group):
    """One bit of one element differs."""
    name, sums = "lm_head.weight", client.checksums()
    own = whole[name].clone()
    own.view(torch.int32)[100, 7] ^= group.rank()
    replicated = DTensor.from_local(own, init_device_mesh("cpu", (2,)), [Replicate()])
    others = [pair for pair in whole.items() if pair[0] != name]
    in_other_batches = [*others, (name, own)] if group.rank() else [(name, own), *others]
    for source in (whole | {name: own}, whole | {name: replicated}, iter(in_other_batches)):
        with pytest.raises(moiety.Error, match=f"trainer ranks 0 and 1 hold different values of '{name}'"):
            client.push_weights(source, group=group)
    assert client.checksums() == sums


def push_to_two_engines(client, folder, group):
    with serve(folder) if group.rank() else moiety.Client(client.address) as own:
        with pytest.raises(moiety.Error, match=f"one engine.*{client.address} and rank 1 another"):
            own.push_weights(folder, group=group)


def push_different_lists(client, whole, state, group):
    """Each push takes several batches."""
    first, *rest = whole.items()
    half = len(rest) // 2
    stage = [first, *rest[:half]] if group.rank() == 0 else [*rest[half:], first]  # Both hold the embedding.
    shards = [pair for pair in state.items() if pair[0] != first[0]]
    shuffled = [first, *shards] if group.rank() == 0 else shards[::-1]
    zeros, sums = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}, client.checksums()
    terms, mesh = zeros if group.rank() else whole, state[NORM].device_mesh
    sums_to_gather = [(name, DTensor.from_local(term, mesh, [Partial()])) for name, term in terms.items()]
    for source, options in [
        (sums_to_gather[:: -1 if group.rank() else 1], dict(in_place=True)),
        (stage, {}),
        (stage, dict(in_place=True)),
        (iter(stage), {}),
        (iter(stage) if group.rank() else stage, dict(in_place=True)),
        (shuffled, {}),
        (shuffled, dict(in_place=True)),
    ]:
        client.push_weights(zeros, group=group)
        client.push_weights(source, group=group, **options)
        assert client.checksums() == sums
    for source in (stage + stage[:1], iter(stage + stage[:1])):
        with pytest.raises(moiety.Error, match="duplicate"):
            client.push_weights(source, group=group)
    with pytest.raises(moiety.Error, match="at the same point"):
        client.push_weights(iter(shuffled), group=group)


def push_from_gpus(client, whole, others, group, device):
    def shares(axis):
        """As the verl plug-in gives them."""
        for name, tensor in on_gpu.items():
            dim = axis % tensor.ndim
            first, end = (tensor.shape[dim] * rank // 2 for rank in (group.rank(), group.rank() + 1))
            own = describe(name, tensor.narrow(dim, first, end - first))
            starts = tuple(first if at == dim else 0 for at in range(tensor.ndim))
            yield name, dataclasses.replace(own, shape=tuple(tensor.shape), box=Box(starts, own.box.sizes))

    on_gpu, sums = {name: tensor.to(device) for name, tensor in whole.items()}, client.checksums()
    stage = dict(list(on_gpu.items())[group.rank() :: 2])
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            pretend_to_have_a_gpu(patch)
        for source in (stage, iter(on_gpu.items()), shares(0), shares(-1)):
            client.push_weights(others, group=group, transport="shared_memory")
            client.push_weights(source, group=group, transport="cuda_ipc")
            assert client.last_push.handed_bytes == client.last_push.sent_bytes
            assert client.last_push.device_bytes == sum(tensor.nbytes for tensor in whole.values())
            assert client.checksums() == sums

        name = "lm_head.weight"
        own = on_gpu[name].clone()
        own[100, [7, 9]] *= 1 - 2 * group.rank()  # In a plain sum of words, two signs would cancel.
        with pytest.raises(moiety.Error, match=f"trainer ranks 0 and 1 hold different values of '{name}'"):
            client.push_weights(iter([(name, own)]), partial=True, group=group, transport="cuda_ipc")
        mixed = [(name, whole[name] if group.rank() else on_gpu[name])]
        client.push_weights(iter(mixed), partial=True, group=group, transport="cuda_ipc")


def roll_out_with_fsdp1(client, folder):
    base, inner = load_model(folder), load_model(folder)
    adapted = random_peft_model(inner, ("attention",), modules_to_save=["gate"])
    expected = [moiety.trl.score(model, ROLLOUT) for model in (base, adapted)]
    client.push_weights({NORM: torch.zeros_like(base.model.norm.weight)}, partial=True, group=distributed.group.WORLD)
    policies = ModuleWrapPolicy({type(base.model.layers[0])}), peft.utils.other.fsdp_auto_wrap_policy(adapted)
    for model, policy, adapter, [scores] in zip((base, adapted), policies, (None, "fsdp1"), expected, strict=True):
        trainer = mock.Mock(is_fsdp_enabled=True, tools=None, state=mock.Mock(global_step=0))
        trainer.callback_handler.callbacks = []
        trainer.model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        trainer.accelerator = mock.Mock(num_processes=2, unwrap_model=lambda wrapper: wrapper.module)
        no_prompts = mock.patch("moiety.trl.hook._tokenize", return_value=[])
        with no_prompts, mock.patch("moiety.trl.policy.request_fields", return_value={}):
            moiety.trl.rollout_func(client, adapter="fsdp1")([], trainer)
        [sample] = client.generate([PROMPT], adapter=adapter, max_tokens=1, prompt_logprobs=0)
        assert sample.prompt_logprobs[1:] == pytest.approx(scores, abs=CPU_TOLERANCE)


def main(rank, rendezvous, address, folder, device):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh, group, client = init_device_mesh("cpu", (2,)), distributed.group.WORLD, moiety.Client(address)
    plan.BATCH_BYTES, transports.CHUNK_BYTES = 400_000, 7_000

    whole = load_model(folder).state_dict()
    columns = {name: distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)]) for name, tensor in whole.items()}
    assert client.push_weights(columns, group=group, transport="shared_memory") == 1
    assert client.last_push.shared_bytes == client.last_push.sent_bytes > 0
    sums = client.checksums()

    state = shard(load_model(folder), mesh).state_dict()
    assert state["lm_head.weight"].to_local().shape[0] == (130, 129)[group.rank()]
    push_faults(client, state, group)
    push_diverged_replicas(client, whole, group)
    push_to_two_engines(client, folder, group)
    halved = {name: tensor.clone() for name, tensor in state.items()}
    for tensor in halved.values():
        (tensor.to_local() if hasattr(tensor, "to_local") else tensor).view(-1)[::50] /= 2
    assert client.push_weights(halved, group=group, delta=True) == 2
    dense = client.last_push.sent_bytes
    assert client.push_weights(iter(state.items()), group=group, delta=True, transport="shared_memory") == 3
    assert 0 < client.last_push.sent_bytes < 0.08 * dense
    assert client.checksums() == sums
    push_different_lists(client, whole, state, group)

    push_from_gpus(client, whole, halved, group, device)
    if device == "cpu":
        roll_out_with_fsdp1(client, folder)

    adapted = shard(random_peft_model(load_model(folder), ("attention", "experts"), rank=1), mesh)
    assert any(p.to_local().numel() == 0 for p in adapted.parameters()) == (group.rank() == 1)
    assert client.push_adapter("policy", adapted, group=group, version=9) == 9
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
