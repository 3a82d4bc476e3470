"""Pushes from several trainer ranks, and to several hosts."""

import os
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from moiety.v1 import weights_pb2, weights_pb2_grpc
from push_tools import rank_processes, read_tensors, stored_checksums
from rig.adapters import random_adapter
from rig.engine import ask, random_requests, serve
from rig.models import tiny_model
from rig.oracle import assert_matches

REQUESTS = random_requests(12, adapters=[None, "policy"])


def run_trainers(script, count, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    program = [sys.executable, Path(__file__).with_name(script)]
    trainers = [subprocess.Popen([*program, str(rank), *arguments], env=environment) for rank in range(count)]
    try:
        assert [trainer.wait(300) for trainer in trainers] == [0] * count
    finally:
        for trainer in trainers:
            trainer.kill()


def test_fsdp2_over_tensor_and_expert_parallelism_gathers_no_model(tmp_path):
    new = tiny_model("olmoe", seed=1)
    with serve(tiny_model("olmoe")) as client:
        run_trainers("push_trainer_2d.py", 4, tmp_path / "rendezvous", client.address, new)
        assert client.checksums() == stored_checksums(read_tensors(new), "cpu")


def test_two_fsdp2_ranks_with_uneven_and_empty_shards(device, tmp_path):
    new = tiny_model("deepseek_v3", seed=1)
    with serve(tiny_model("deepseek_v3"), "ep2-allgather", device=device) as client:
        run_trainers("push_trainer.py", 2, tmp_path / "rendezvous", client.address, new, device)
        assert client.checksums() == stored_checksums(read_tensors(new), device)
        adapters = {"policy": random_adapter(new, ("attention", "experts"), rank=1)}
        assert_matches(new, REQUESTS, ask(client, REQUESTS), adapters=adapters, device=device)


def test_a_commit_may_outlast_the_groups_timeout(tmp_path):
    model = tiny_model("olmoe")
    with serve(model) as client:
        run_trainers("push_trainer_waiting.py", 2, tmp_path / "rendezvous", client.address, random_adapter(model))
        assert [adapter.version for adapter in client.list_adapters()] == [2]


def test_each_host_gets_only_what_its_ranks_need(two_hosts):
    new = tiny_model("olmoe", seed=1)
    tensors, adapters = read_tensors(new), {"policy": random_adapter(new)}
    with serve(tiny_model("olmoe"), "ep4-alltoall", admin_key="key-for-the-test") as client:
        client.push_weights(tensors, transport="grpc")
        needed = sum(tensor.nbytes * (1 if ".experts." in name else 2) for name, tensor in tensors.items())
        assert client.last_push.sent_bytes == needed
        client.push_adapter("policy", adapters["policy"], transport="shared_memory")
        assert client.last_push.shared_bytes == client.last_push.sent_bytes > 0
        assert client.checksums() == stored_checksums(tensors, "cpu")
        assert_matches(new, REQUESTS, ask(client, REQUESTS), adapters=adapters)

        # The second host wants the key too, and the job stops cleanly with a push open.
        request = weights_pb2.BeginPushRequest(base={}, more_tensors=True)
        push = client.connection.call(weights_pb2_grpc.WeightsStub(client.connection.channel).BeginPush, request)
        with client.connection.open_channel(push.hosts[1].address) as channel, pytest.raises(grpc.RpcError) as refusal:
            weights_pb2_grpc.StagingStub(channel).Upload(iter([weights_pb2.Chunk(push_id=push.push_id)]))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        first = next(rank for rank in rank_processes(client) if rank.environ()["OMPI_COMM_WORLD_RANK"] == "0")
        first.terminate()
        assert client.process.wait(60) == 0
