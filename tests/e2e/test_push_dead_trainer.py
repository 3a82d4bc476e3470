"""A push ends with its trainer: it then blocks nothing, and never commits. An admin can see and abort open pushes."""

import contextlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

import moiety
from moiety.push import engine
from moiety.v1 import weights_pb2
from push_tools import BarePush, eventually, read_tensors
from rig.engine import serve
from rig.models import tiny_model

NORM = "model.norm.weight"
TRAINER = """
import sys, time
import numpy as np
import moiety
from moiety.push import chunks, engine, transports, upload

address, moment, transport, idle_timeout = sys.argv[1:]

def hang(*_, **__):
    print("there", flush=True)
    time.sleep(300)

if moment == "before holding":
    engine.RemotePush.join = hang
elif moment == "before uploading":
    upload.Uploader.start = lambda *_: (time.sleep(0.3), hang())
elif moment == "uploading":
    transports.CHUNK_BYTES, pack, calls = 64, chunks.Chunk.pack, iter(range(2))
    chunks.Chunk.pack = lambda *arguments: hang() if next(calls) else pack(*arguments)
elif moment == "before committing":
    engine.RemotePush.commit = hang
else:
    commit = engine.RemotePush.commit
    engine.RemotePush.commit = lambda push: (print("there", flush=True), commit(push))[1]
options = dict(partial=True, running="finish", transport=transport, idle_timeout=float(idle_timeout))
moiety.Client(address).push_weights({"model.norm.weight": np.zeros(96)}, **options)
"""


@pytest.fixture(scope="module")
def running():
    long_context = ["--hf-overrides", '{"max_position_embeddings": 65536}', "--num-gpu-blocks-override", 4096]
    with serve(tiny_model("olmoe"), "ep2-alltoall", *long_context) as client:
        yield client


@pytest.fixture
def client(running):
    """Afterwards nothing is committed, open or blocked."""
    version, sums = running.status().base_version, running.checksums()
    yield running
    assert not running.status().open_pushes
    running.sleep(1)
    running.wake_up()
    assert (running.status().base_version, running.checksums()) == (version, sums)
    running.push_weights(read_tensors(tiny_model("olmoe")), in_place=True)


@contextlib.contextmanager
def trainer_at(client, moment, transport="auto", idle_timeout=3600):
    command = [sys.executable, "-c", TRAINER, client.address, moment, transport, str(idle_timeout)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            assert trainer.stdout.readline() == "there\n"
            assert len(client.status().open_pushes) == 1
            yield trainer
        finally:
            trainer.kill()


@contextlib.contextmanager
def busy(client):
    """Keeps a request running, so that a commit with running="finish" waits."""
    with ThreadPoolExecutor(1) as pool:
        samples = pool.submit(client.generate, [[1, 2, 3]], max_tokens=32_000, ignore_eos=True)
        eventually(lambda: client.status().running == 1 or (samples.done() and samples.result()))
        try:
            yield
        finally:
            client.abort()
        assert samples.result()[0].finish_reason == "abort"
    time.sleep(0.3)  # A commit that was still waiting would switch now.


def ends_within(client, seconds):
    eventually(lambda: not client.status().open_pushes, seconds)


@pytest.mark.parametrize(
    ("moment", "transport", "seconds"),
    [
        ("before holding", "auto", 13),
        ("before uploading", "auto", 3),
        ("uploading", "grpc", 3),
        ("uploading", "shared_memory", 3),
        ("before committing", "auto", 3),
    ],
)
def test_a_killed_trainer(client, moment, transport, seconds):
    with trainer_at(client, moment, transport) as trainer:
        trainer.kill()
        ends_within(client, seconds)


def test_a_trainer_killed_while_its_commit_waits(client):
    with busy(client), trainer_at(client, "committing") as trainer:
        time.sleep(0.3)
        trainer.kill()
        ends_within(client, 3)


def test_a_trainer_that_freezes_with_its_connection_open(client):
    with trainer_at(client, "before committing", idle_timeout=20) as trainer:
        time.sleep(6)  # Longer than the silence that is allowed, but its heart beats.
        assert client.status().open_pushes
        trainer.send_signal(signal.SIGSTOP)
        ends_within(client, 8)
    assert "fell silent" in client.output


def commit_later(client, timeout=None):
    push = BarePush(client, {NORM: torch.zeros(96)}, partial=True, running=weights_pb2.RUNNING_POLICY_FINISH).send()
    request = weights_pb2.CommitPushRequest(push_id=push.id)
    return push, push.weights.CommitPush.future(request, timeout, client.connection.metadata())


def test_a_plain_client_that_leaves_while_its_commit_waits(client):
    with busy(client):
        push, call = commit_later(client)
        time.sleep(0.3)
        call.cancel()
        ends_within(client, 3)
    with pytest.raises(moiety.Error, check=lambda error: error.reason == "SENDER_GONE"):
        push.commit()


def test_a_plain_client_may_repeat_a_commit_whose_deadline_passed(running):
    version = running.status().base_version
    with busy(running):
        push, call = commit_later(running, timeout=0.3)
        assert call.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
        time.sleep(0.3)
    assert push.commit() == version + 1
    running.push_weights(read_tensors(tiny_model("olmoe")))


def test_an_admin_sees_and_aborts_open_pushes(client, monkeypatch):
    commit = engine.RemotePush.commit

    def commit_once_aborted(push):
        ends_within(client, 30)
        return commit(push)

    monkeypatch.setattr(engine.RemotePush, "commit", commit_once_aborted)
    with moiety.Client(client.address) as trainer, ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(trainer.push_weights, read_tensors(tiny_model("olmoe", seed=1)), in_place=True)
        eventually(lambda: client.status().open_pushes and client.status().open_pushes[0].age_seconds > 1)
        [push] = client.status().open_pushes
        assert (push.adapter, push.in_place) == ("", True) and "127.0.0.1" in push.sender
        client.abort_push(push.push_id)
        with pytest.raises(moiety.Error, match="was aborted", check=lambda error: error.reason == "PUSH_ABORTED"):
            pushing.result()
    monkeypatch.undo()
    with pytest.raises(moiety.Error, match="no push has the id"):
        client.abort_push("unknown")
