"""Pushes by CUDA IPC, and adapters staged in the memory of earlier versions."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import moiety
from moiety.push import cuda_ipc, plan
from moiety.v1 import weights_pb2
from pretend_gpu import pretend_to_have_a_gpu
from push_tools import BarePush, answers, eventually, read_tensors, staging_files, stored_checksums
from rig.adapters import random_adapter
from rig.engine import ask, random_requests, serve
from rig.models import tiny_model
from rig.oracle import assert_matches

NORM = "model.norm.weight"
REQUESTS = random_requests(12, adapters=["policy"], max_tokens=4)
on_the_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True)
def small_buffer(device, monkeypatch):
    monkeypatch.setattr(cuda_ipc, "MAX_BUFFER_BYTES", (1 << 20) + 1)  # The largest tensor of a bundle must fit.
    if device == "cpu":
        pretend_to_have_a_gpu(monkeypatch)


@pytest.fixture(scope="module")
def client(device):
    flags = ["--deterministic", "--max-loras", "2", "--max-lora-rank", "128", "--enable-eplb"]
    with serve(tiny_model("olmoe"), "ep2-alltoall", *flags, "--num-redundant-experts", "4", device=device) as client:
        yield client


def large_adapter(seed, device):
    """One that is worth a segment: its folder, its tensors and its config."""
    folder = random_adapter(tiny_model("olmoe"), rank=128, seed=seed)
    tensors = {name: torch.nn.Parameter(t.to(device)) for name, t in read_tensors(folder).items()}
    return folder, tensors, json.loads((folder / "adapter_config.json").read_text())


@torch.no_grad()
def hand_over(client, name, seed, device):
    _, tensors, config = large_adapter(seed, device)
    client.push_adapter(name, tensors, config, transport="cuda_ipc")
    assert client.last_push.handed_bytes == client.last_push.sent_bytes > 4 << 20
    for tensor in tensors.values():
        tensor.fill_(float("nan"))


def test_adapters_outlive_their_tensors_evictions_and_moves(client, device):
    expected = []
    for seed in (0, 1):
        client.push_adapter("policy", large_adapter(seed, "cpu")[0], transport="shared_memory")
        expected.append(answers(client, REQUESTS))
    assert expected[0] != expected[1]

    seen = set()
    for seed in (0, 1, 1, 0, 0):  # Each segment gets other values than it had.
        hand_over(client, "policy", seed, device)
        assert answers(client, REQUESTS) == expected[seed]
        eventually(lambda: len(staging_files(client)) == 2)  # The push's transfer memory has gone.
        seen |= staging_files(client)
    assert len(seen) == 2

    for name in "ab":
        hand_over(client, name, 1, device)
        client.generate([[1, 2, 3]], adapter=name, max_tokens=1)
    assert [each.name for each in client.list_adapters() if each.resident] == ["a", "b"]
    assert answers(client, REQUESTS) == expected[0]
    assert client.rebalance() > 0
    assert answers(client, REQUESTS) == expected[0]
    adapters = {"policy": large_adapter(0, "cpu")[0]}
    assert_matches(tiny_model("olmoe"), REQUESTS, ask(client, REQUESTS), adapters=adapters, device=device)

    for name in ("a", "b", "policy"):
        client.unload_adapter(name)
    eventually(lambda: 2 <= len(staging_files(client)) <= 3)  # The ranks keep two each, and may differ on which.


def test_a_refused_adapter_leaves_the_old_one(client, device):
    for _ in range(2):
        hand_over(client, "policy", 0, device)
    before = answers(client, REQUESTS)
    _, tensors, config = large_adapter(1, device)
    last = max(tensors)
    spoiled = tensors[last].detach().clone()
    spoiled[-1, -1] = float("nan")
    for sent, settings, message in [
        (tensors | {last: spoiled}, config, "holds NaN"),
        (tensors | {last: tensors[last][1:]}, config, "has the shape"),
        (tensors, config | {"r": 32}, "has rank 128"),  # The same tensors as were matched before.
    ]:
        with pytest.raises(moiety.Error, match=message):
            client.push_adapter("policy", sent, settings, transport="cuda_ipc")
    assert answers(client, REQUESTS) == before


def test_base_weights(client, device, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_BYTES", 300_000)
    old, new = (read_tensors(tiny_model("olmoe", seed=seed)) for seed in (0, 1))
    cold = answers(client)

    def pairs():
        buffer = torch.empty(max(tensor.numel() for tensor in new.values()), device=device)
        for name, tensor in new.items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    client.push_weights(pairs(), transport="cuda_ipc")
    assert client.last_push.handed_bytes == client.last_push.sent_bytes
    assert client.checksums() == stored_checksums(new, device)
    client.push_weights({n: t if n == NORM else t.to(device) for n, t in old.items()}, transport="cuda_ipc")
    assert answers(client) == cold


def test_auto_hands_over_only_what_the_engine_can_reach(client, device):
    """An engine on the CPU refuses the handle, as one does that cannot see the trainer's GPU."""
    folder, tensors, config = large_adapter(0, device)
    client.push_adapter("policy", folder, transport="grpc")
    expected = answers(client, REQUESTS[:2])
    client.unload_adapter("policy")
    with moiety.Client(client.address) as pusher:
        for _ in range(2):
            pusher.push_adapter("policy", tensors, config)
            report = pusher.last_push
            assert (report.handed_bytes if device == "cuda" else report.shared_bytes) == report.sent_bytes > 0
            assert answers(client, REQUESTS[:2]) == expected


@on_the_gpu
def test_auto_sends_gpu_tensors_to_an_engine_on_the_cpu(device):
    new = read_tensors(tiny_model("olmoe", seed=1))
    with serve(tiny_model("olmoe")) as client:
        client.push_weights({name: tensor.cuda() for name, tensor in new.items()})
        assert client.last_push.shared_bytes == client.last_push.sent_bytes
        assert client.checksums() == stored_checksums(new, "cpu")


def test_an_unusable_handle(client, device):
    sums = client.checksums()
    for handle in (b"short", bytes(64)):
        push = BarePush(client, {NORM: torch.zeros(96)}, partial=True)
        chunk = weights_pb2.Chunk(push_id=push.id, extents=[dict(whole_tensors=1)], device=dict(cuda_ipc_handle=handle))
        with pytest.raises(moiety.Error, match="cannot open the CUDA IPC handle"):
            push.send(chunk)
        with pytest.raises(moiety.Error, match="cannot open the CUDA IPC handle"):
            push.commit()
    assert client.checksums() == sums


@on_the_gpu
def test_a_chunk_outside_the_memory(client, device):
    buffer = cuda_ipc.IpcBuffer(torch.ones(1, device="cuda").get_device(), 2 << 20)
    for offset in (-1, (2 << 20) - 8, 1 << 40):
        push = BarePush(client, {NORM: torch.zeros(96)}, partial=True)
        place = dict(cuda_ipc_handle=buffer.handle, offset=offset)
        with pytest.raises(moiety.Error, match="outside", check=lambda e: e.code == grpc.StatusCode.INVALID_ARGUMENT):
            push.send(weights_pb2.Chunk(push_id=push.id, extents=[dict(whole_tensors=1)], device=place))
    buffer.close()


@on_the_gpu
@pytest.mark.parametrize("transport", ["grpc", "cuda_ipc"])
def test_an_async_push_waits_for_the_callers_stream(client, device, transport):
    old, value = read_tensors(tiny_model("olmoe"))[NORM], torch.zeros(96, device="cuda")
    torch.cuda.synchronize()

    async def push():
        async with moiety.AsyncClient(client.address) as pusher:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(500_000_000)
                await pusher.push_weights({NORM: value.fill_(2)}, partial=True, transport=transport)

    asyncio.run(push())
    assert client.checksums([NORM]) == stored_checksums({NORM: torch.full((96,), 2.0)}, device)
    client.push_weights({NORM: old}, partial=True)


@pytest.mark.parametrize("transport", ["grpc", "cuda_ipc"])
def test_names_that_come_again_may_hold_other_tensors(client, device, transport):
    """The client and the engine both remember the last push, and neither may rely on that."""
    _, tensors, config = large_adapter(0, device)
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    last = max(tensors)  # It shares a bundle with others.

    def push(changed):
        client.push_adapter("policy", tensors, config, transport=transport)
        client.push_adapter("policy", tensors | {last: changed}, config, transport=transport)
        return answers(client, REQUESTS[:2])

    rounded = tensors[last].half()
    expected = push(rounded.float())
    assert push(rounded) == push(rounded.float().cpu()) == push(rounded.cpu().numpy()) == expected
    assert push(rounded.float().t().contiguous().t()) == expected != push(-tensors[last])
    spoiled = tensors[last].clone()
    spoiled[-1, -1] = float("inf")
    for changed, message in [
        (spoiled, "holds NaN or infinity"),
        (tensors[last].int(), "has the type I32"),
        (tensors[last].flatten(), "has the shape"),
        (tensors[last].to("meta"), "meta device"),
        (tensors[last].to_sparse(), "sparse"),
    ]:
        with pytest.raises(moiety.Error, match=f"{last}.*{message}"):
            push(changed)

    for _ in range(8):  # The engine forgets what this client has listed.
        with moiety.Client(client.address) as other:
            other.push_adapter("policy", random_adapter(tiny_model("olmoe")))
    assert push(rounded.float()) == expected


def test_only_the_shapes_that_an_adapter_has_are_held_against_it(client, monkeypatch):
    def adapter(**config):
        folder = random_adapter(tiny_model("olmoe"), ("attention",), **config)
        return read_tensors(folder), json.loads((folder / "adapter_config.json").read_text())

    def push(name, source):
        return pusher.push_adapter(name, *source)

    plain, patterned = adapter(), adapter(rank_pattern={"layers.1.self_attn.v_proj": 4})
    assert list(plain[0]) == list(patterned[0])
    with moiety.Client(client.address) as pusher:
        with pytest.raises(moiety.Error, match="builds on version"):
            pusher.push_adapter("a", *plain, if_version=12345)
        assert [push("a", source) for source in (patterned, plain, patterned, plain)] == [1, 2, 3, 4]
        for _ in range(8):  # The engine forgets what has been listed.
            with moiety.Client(client.address) as other:
                other.push_adapter("b", *plain)
        assert push("a", patterned) == 5
        with ThreadPoolExecutor(2) as pool:
            last = pool.map(lambda name, source: [push(name, source) for _ in range(10)][-1], "ab", (plain, patterned))
            assert list(last) == [15, 18]

        push("a", plain)
        call, requests = pusher.connection.call, []
        monkeypatch.setattr(pusher.connection, "call", lambda *given: (requests.append(given[1]), call(*given))[1])
        assert [push("a", plain), push("a", plain)] == [17, 18]
        begun = [request for request in requests if isinstance(request, weights_pb2.BeginPushRequest)]
        assert [len(request.tensors) for request in begun] == [0, 0]  # A repeated push lists nothing.
    for name in "ab":
        client.unload_adapter(name)


DYING_TRAINER = """
import os, signal, sys, time
import torch
import moiety
from moiety.push import cuda_ipc

def write(*arguments, first=cuda_ipc.IpcBuffer.write, calls=iter(range(2))):
    if next(calls) == 0:
        return first(*arguments)
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)

cuda_ipc.MAX_BUFFER_BYTES, cuda_ipc.IpcBuffer.write = 1024, write
pairs = [("model.norm.weight", torch.ones(96, device="cuda"))]
moiety.Client(sys.argv[1]).push_weights(pairs, partial=True, transport="cuda_ipc")
"""


@on_the_gpu
def test_a_trainer_killed_while_the_engine_has_its_memory(client, device):
    before = client.checksums(), answers(client)
    assert subprocess.run([sys.executable, "-c", DYING_TRAINER, client.address], timeout=120).returncode == -9
    eventually(lambda: not client.status().open_pushes, seconds=5)
    assert (client.checksums(), answers(client)) == before
