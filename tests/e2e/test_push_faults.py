"""Every fault gives a clear error, frees its staging, and leaves the old version serving, bit for bit."""

import asyncio
import gc
import itertools
import json
import shutil
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import torch

import moiety
from moiety.push import upload
from push_tools import BarePush, answers, eventually, rank_processes, read_tensors, staging_files
from rig.adapters import random_adapter
from rig.engine import random_requests, serve
from rig.models import tiny_model

Code = grpc.StatusCode
REQUESTS = random_requests(2, adapters=[None, "policy"], max_tokens=3)
NORM = "model.norm.weight"
LAST_EXPERT = "model.layers.1.mlp.experts.15.down_proj.weight"  # Only the last rank has it.


@pytest.fixture(scope="module")
def running(device):
    model = tiny_model("olmoe")
    adapters = {"policy": random_adapter(model)}
    with serve(model, "ep2-alltoall", "--deterministic", adapters=adapters, device=device) as client:
        yield client, answers(client, REQUESTS), client.checksums()


@pytest.fixture
def client(running):
    client, cold, sums = running
    yield client
    eventually(lambda: not is_staging(client))
    assert client.checksums() == sums
    assert answers(client, REQUESTS) == cold
    assert [(adapter.name, adapter.version) for adapter in client.list_adapters()] == [("policy", 0)]


@pytest.fixture
def new():
    return read_tensors(tiny_model("olmoe", seed=1))


def is_staging(client):
    return len(staging_files(client)) > 1  # One holds the adapter from disk.


def refused(code, message, reason=""):
    return pytest.raises(moiety.Error, match=message, check=lambda e: e.code == code and reason in ("", e.reason))


def spoil(tensor, value):
    tensor = tensor.double()
    tensor.view(-1)[-1] = value
    return tensor


BAD_TENSORS = {
    "unknown": (lambda t: t | {"model.nrom.weight": t[NORM]}, f'unknown tensor.*did you mean "{NORM}"'),
    "missing": (lambda t: {n: v for n, v in t.items() if n != LAST_EXPERT}, f'missing tensor "{LAST_EXPERT}"'),
    "twice": (lambda t: [*t.items(), (NORM, t[NORM])], f"{NORM}.* is a duplicate"),
    "two spellings": (lambda t: t | {"module." + NORM: t[NORM]}, f"{NORM}.* is a duplicate"),
    "shape": (lambda t: t | {LAST_EXPERT: t[LAST_EXPERT].t()}, r"has the shape \[32, 96\].*\[96, 32\]"),
    "integers": (lambda t: t | {NORM: t[NORM].int()}, "has the type I32"),
    "nan": (lambda t: t | {LAST_EXPERT: spoil(t[LAST_EXPERT], float("nan"))}, f"{LAST_EXPERT}.* holds NaN"),
    "overflow": (lambda t: t | {NORM: spoil(t[NORM], 1e300)}, f"{NORM}.* too large"),
    "meta": (lambda t: t | {NORM: t[NORM].to("meta")}, "meta device"),
    "a list": (lambda t: t | {NORM: t[NORM].tolist()}, "is a list"),
    "no names": (lambda t: list(t.values()), r"\(name, tensor\) pairs"),
    "nothing": (lambda t: {}, "no tensors"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_bad_tensors(client, new, case):
    change, message = BAD_TENSORS[case]
    with refused(Code.INVALID_ARGUMENT, message):
        client.push_weights(change(new))


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_bad_adapters(client, transport):
    folder = random_adapter(tiny_model("olmoe"), seed=1)
    tensors, config = read_tensors(folder), json.loads((folder / "adapter_config.json").read_text())
    last = max(tensors)
    for sent, settings, message in [
        (tensors | {last: spoil(tensors[last], float("inf"))}, config, "NaN|infinit"),
        (tensors | {last.replace("layers.1", "layers.9"): tensors[last]}, config, "layers.9"),
        (tensors, config | {"r": 4}, "rank"),
        (tensors, None, "config="),
    ]:
        for source in (sent, iter(sent.items())):
            with pytest.raises(moiety.Error, match=message):
                client.push_adapter("policy", source, settings, transport=transport)
    with pytest.raises(moiety.Error, match="repeats"):
        client.push_adapter("policy", [*tensors.items(), (last, -tensors[last])], config)
    with pytest.raises(moiety.Error, match="--max-lora-rank"):
        client.push_adapter("policy", random_adapter(tiny_model("olmoe"), rank=40))
    with pytest.raises(moiety.Error, match="name"):
        client.push_adapter("", folder)
    with refused(Code.FAILED_PRECONDITION, 'builds on version 0, but adapter "other" is not loaded'):
        client.push_adapter("other", folder, if_version=0)


def test_a_stale_version_is_refused_and_the_iterator_drained(client, new, monkeypatch):
    monkeypatch.setattr(moiety.push.plan, "BATCH_BYTES", 1000)
    pairs = iter(new.items())
    with refused(Code.FAILED_PRECONDITION, "builds on version 77777, but the base weights are at version"):
        client.push_weights(pairs, if_version=77777)
    assert next(pairs, None) is None


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_an_iterator_that_raises(client, new, transport, monkeypatch):
    def pairs():
        yield from list(new.items())[:20]
        raise KeyError("the trainer's own")

    monkeypatch.setattr(moiety.push.plan, "BATCH_BYTES", 30_000)
    with pytest.raises(KeyError):
        client.push_weights(pairs(), transport=transport)


def test_a_bad_checksum(client, new):
    push = BarePush(client, new)
    chunk = push.chunk(3)
    chunk.data = chunk.data[:-1] + bytes([chunk.data[-1] ^ 1])
    with refused(Code.DATA_LOSS, "does not match its checksum"):
        push.send(push.chunk(0), chunk)
    eventually(lambda: not is_staging(client))  # Without a word from the sender.
    with refused(Code.DATA_LOSS, "does not match its checksum"):
        push.commit()


def test_an_overlap_and_a_gap(client, new):
    push = BarePush(client, {NORM: new[NORM]}, partial=True).send()
    with refused(Code.INVALID_ARGUMENT, f"bytes 10 to 20 of .{NORM}. overlap"):
        push.send(push.chunk(0, 10, 20))
    with refused(Code.INVALID_ARGUMENT, "overlap"):
        push.commit()

    push = BarePush(client, {NORM: new[NORM]}, partial=True)
    with refused(Code.FAILED_PRECONDITION, f"bytes 10 to 12 of .{NORM}. never arrived"):
        push.send(push.chunk(0, 12), push.chunk(0, 0, 10)).commit()


def test_bad_deltas(client, device):
    dtype, size = ("F32", 4) if device == "cpu" else ("BF16", 2)

    def begin(dtype=dtype, changed=2, **fields):
        spec = dict(name=NORM, dtype=dtype, shape=[96], delta=dict(changed=changed))
        return BarePush(client, {}, partial=True, specs=[spec], **fields)

    current = client.status().base_version
    with refused(Code.INVALID_ARGUMENT, "needs if_version"):
        begin()
    with refused(Code.INVALID_ARGUMENT, "must have the stored type"):
        begin("F16", if_version=current)
    with refused(Code.INVALID_ARGUMENT, "has 96 elements"):
        begin(changed=97, if_version=current)
    for indices, message in [([5, 4], "must ascend"), ([5, 96], "stay below 96"), ([4, 5], "does not match")]:
        push = begin(if_version=current)
        with pytest.raises(moiety.Error, match=message):
            push.send(push.chunk(0, data=np.array(indices, "<u4").tobytes() + bytes(2 * size))).commit()


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_a_tensor_that_changes_during_the_push(client, new, transport, monkeypatch):
    start = upload.Uploader.start
    monkeypatch.setattr(upload.Uploader, "start", lambda *arguments: (start(*arguments), new[NORM].mul_(2)))
    with refused(Code.ABORTED, f"{NORM}.* changed during the push"):
        client.push_weights(new, transport=transport)


REWRITES = {
    "truncated": lambda file, other: file.write_bytes(b""),
    "overwritten": lambda file, other: file.write_bytes(other.read_bytes()),
    "replaced": lambda file, other: shutil.copy(other, file.with_name("new")).replace(file),
    "removed": lambda file, other: file.unlink(),
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("batch_bytes", [30_000, 1 << 30], ids=["while reading", "before the commit"])
def test_a_checkpoint_that_is_rewritten_during_the_push(client, rewrite, batch_bytes, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("olmoe", seed=1), tmp_path / "latest")
    file, start, calls = max(folder.glob("*.safetensors")), upload.Uploader.start, itertools.count()

    def start_and_rewrite(*arguments):
        start(*arguments)
        if next(calls) == 0:
            REWRITES[rewrite](file, tiny_model("olmoe") / file.name)

    monkeypatch.setattr(moiety.push.plan, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(upload.Uploader, "start", start_and_rewrite)
    with refused(Code.ABORTED, f"{file.name} changed during the push"):
        client.push_weights(folder)


def test_bad_places_in_the_transfer_memory(client, new):
    for fields, code, message in [
        (dict(transfer_offset=1 << 40), Code.DATA_LOSS, "shorter"),
        (dict(transfer_offset=-8), Code.INVALID_ARGUMENT, "cannot read"),
        (dict(transfer_offset=0, written=True), Code.INVALID_ARGUMENT, "more than one place"),
        (dict(data_follows=True), Code.ABORTED, "sender went away"),
    ]:
        push = BarePush(client, {NORM: new[NORM]}, partial=True)
        with refused(code, message):
            push.send(moiety.v1.weights_pb2.Chunk(push_id=push.id, extents=[dict(whole_tensors=1)], **fields))
        with refused(code, message):
            push.commit()


def test_metadata_that_is_no_chunk(client):
    upload = client.connection.channel.unary_unary("/moiety.v1.Staging/Upload")
    with refused(Code.INVALID_ARGUMENT, "moiety-chunk-bin is not a moiety.v1.Chunk"), client.connection.errors():
        upload(b"", metadata=(*client.connection.metadata(), ("moiety-chunk-bin", b"\xff")))


def test_only_a_silent_push_expires(client, new):
    push = BarePush(client, new, idle_timeout_seconds=1.5)
    for tensor in range(10):
        push.send(push.chunk(tensor))
        time.sleep(0.2)
    assert is_staging(client)
    eventually(lambda: not is_staging(client))
    with refused(Code.DEADLINE_EXCEEDED, "expired after 1.5 idle seconds", "PUSH_EXPIRED"):
        push.commit()


def test_no_memory_on_one_rank(client, new):
    push = BarePush(client, new).send()
    [rank] = [process for process in rank_processes(client) if process.environ()["OMPI_COMM_WORLD_RANK"] == "1"]
    limits = rank.rlimit(psutil.RLIMIT_AS)
    rank.rlimit(psutil.RLIMIT_AS, (rank.memory_info().vms + (256 << 10), limits[1]))
    try:
        with refused(Code.RESOURCE_EXHAUSTED, "rank 1.*memory"):
            push.commit()
    finally:
        rank.rlimit(psutil.RLIMIT_AS, limits)


def test_more_than_the_host_has(client):
    weights = moiety.v1.weights_pb2_grpc.WeightsStub(client.connection.channel)
    for shape, code, message in [
        ([1 << 21, 1 << 21], Code.RESOURCE_EXHAUSTED, "no room for the adapter"),
        ([1 << 40, 1 << 40], Code.INVALID_ARGUMENT, "huge"),
        ([-1, 4], Code.INVALID_ARGUMENT, "huge"),
    ]:
        tensor = dict(name="huge", dtype="F32", shape=shape)
        request = moiety.v1.weights_pb2.BeginPushRequest(adapter=dict(name="a"), tensors=[tensor], more_tensors=True)
        with refused(code, message):
            client.connection.call(weights.BeginPush, request)


def test_of_two_racing_pushes_the_first_to_commit_wins(client, new):
    old = read_tensors(tiny_model("olmoe"))
    version = client.status().base_version
    loser, winner = BarePush(client, new).send(), BarePush(client, old).send()
    with refused(Code.ABORTED, "in place needs the base weights to itself"):
        BarePush(client, old, in_place=True)
    with refused(Code.FAILED_PRECONDITION, "being pushed"):
        client.sleep(1)

    with ThreadPoolExecutor(4) as pool:  # A commit is safe to repeat, even at the same time.
        assert list(pool.map(lambda _: winner.commit(), range(4))) == [version + 1] * 4
    with refused(Code.ABORTED, "another push to the base weights was committed first", "PUSH_SUPERSEDED"):
        loser.commit()
    with refused(Code.FAILED_PRECONDITION, "has been committed"):
        winner.abort()
    assert client.status().base_version == version + 1


def test_an_aborted_push_stays_aborted(client, new):
    push = BarePush(client, {NORM: torch.zeros_like(new[NORM])}, partial=True).send()
    push.abort()
    push.abort()
    with refused(Code.ABORTED, "was aborted", "PUSH_ABORTED"):
        push.commit()
    with refused(Code.NOT_FOUND, "not open", "PUSH_NOT_OPEN"):
        push.send()


def test_ctrl_c_as_the_push_begins(client, new):
    [rank] = [process for process in rank_processes(client) if process.environ()["OMPI_COMM_WORLD_RANK"] == "1"]

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        rank.resume()

    rank.suspend()  # So BeginPush opens the push, but cannot answer yet.
    threading.Timer(0.5, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        client.push_weights(iter(new.items()))  # A collection would start with a dry run.
    eventually(lambda: not client.status().open_pushes, seconds=3)
    BarePush(client, new, in_place=True).abort()  # It would be refused beside an open push.


@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_a_push_that_ends_before_its_upload_says_why(client, new, transport, monkeypatch):
    start, rivals = upload.Uploader.start, []

    def late(*arguments):
        if rivals:
            rivals.pop().commit()
        eventually(lambda: not is_staging(client))
        start(*arguments)

    monkeypatch.setattr(upload.Uploader, "start", late)
    with refused(Code.DEADLINE_EXCEEDED, "expired after 0.1 idle seconds"):
        client.push_weights(new, transport=transport, idle_timeout=0.1)
    rivals.append(BarePush(client, read_tensors(tiny_model("olmoe"))).send())
    with refused(Code.ABORTED, "committed first"):
        client.push_weights(new, transport=transport)


def test_shared_memory_that_is_out_of_reach(client, new, monkeypatch):
    monkeypatch.setattr(moiety.push.transports, "is_local", lambda memory: False)
    with refused(Code.INVALID_ARGUMENT, "'shared_memory' needs the engine on this host"):
        client.push_weights(new, transport="shared_memory")


@pytest.mark.parametrize("stage", ["describing", "beginning", "encoding", "uploading", "committing", "awaiting"])
@pytest.mark.parametrize("transport", ["grpc", "shared_memory"])
def test_a_failed_push_lets_go_of_the_tensors(client, stage, transport, monkeypatch):
    tensors = {NORM: torch.full((96,), float("nan"))}
    tensors |= {"describing": {"x": 3}, "beginning": {"x": torch.ones(3)}}.get(stage, {})
    held = weakref.ref(tensors[NORM].untyped_storage())
    if stage in ("encoding", "uploading"):
        monkeypatch.setattr(moiety.push.chunks.Chunk, "pack", {"encoding": None, "uploading": lambda *_: 0}[stage])

    async def push():
        async with moiety.AsyncClient(client.address) as pusher:
            with pytest.raises(moiety.Error):
                await pusher.push_weights(tensors, partial=True, transport=transport)

    gc.disable()
    try:
        if stage == "awaiting":
            asyncio.run(push())
        else:
            with pytest.raises(TypeError if stage == "encoding" else moiety.Error):
                client.push_weights(tensors, partial=True, transport=transport)
        tensors = None
        eventually(lambda: held() is None, seconds=2)
    finally:
        gc.enable()
