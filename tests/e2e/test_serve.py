"""`moiety serve`: streams, control calls and faults."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import grpc
import pytest

import moiety
from moiety.bundled import MODEL
from moiety.v1 import engine_pb2, engine_pb2_grpc
from rig.engine import run_engine, serve

Code = grpc.StatusCode
PROMPT = list(range(5, 45))
QUEUE = 1100


@pytest.fixture(scope="module")
def client():
    with serve(MODEL, 1, "--deterministic", "--threads", 1, "--max-queued-requests", QUEUE) as client:
        yield client


def call(client, prompts=(PROMPT,), metadata=None, channel=None, **fields):
    """Starts a Generate call and returns at once."""
    fields = dict(max_tokens=4, ignore_eos=True, seed=1) | fields
    request = engine_pb2.GenerateRequest(prompts=[dict(token_ids=prompt, id="mine") for prompt in prompts], **fields)
    stub = engine_pb2_grpc.EngineStub(channel or client.connection.channel)
    return stub.Generate(request, metadata=metadata, timeout=120)


def outputs(responses):
    return [output for response in responses for output in response.outputs]


def tokens(responses):
    return [token for output in outputs(responses) for token in output.token_ids]


def code_of(responses):
    try:
        list(responses)
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def number_in(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def test_a_stream_adds_up_to_the_whole_sample(client):
    fields = dict(max_tokens=40, prompt_logprobs=2, return_routed_experts=True)
    [whole] = outputs(call(client, **fields))
    parts = outputs(call(client, stream=True, **fields))
    for field in ("token_ids", "logprobs", "routed_experts", "prompt_logprobs", "prompt_top_token_ids"):
        assert [value for part in parts for value in getattr(part, field)] == list(getattr(whole, field))
    assert [part.finish_reason for part in parts] == [""] * (len(parts) - 1) + ["length"]


def test_a_bad_prompt_fails_alone(client):
    by_prompt = {output.prompt: output for output in outputs(call(client, [PROMPT, [10**6], []]))}
    assert len(by_prompt[0].token_ids) == 4
    assert "vocabulary" in by_prompt[1].error.message and by_prompt[2].error.code == Code.INVALID_ARGUMENT.value[0]
    assert code_of(call(client, logprobs_mode="raw")) == Code.INVALID_ARGUMENT
    assert outputs(call(client, [])) == []


def test_a_thousand_streams_take_no_threads_and_a_full_queue_refuses(client, show):
    expected = tokens(call(client, [[5]]))
    client.pause()
    streams = [call(client, [[5]], stream=True) for _ in range(1000)]
    wait_until(lambda: client.status().waiting == 1000)
    threads = number_in(client.process, "Threads")
    refusals = [code_of(call(client, n=QUEUE - 999)), code_of(call(client, [[5]] * (QUEUE + 1)))]
    for stream in streams[::2]:
        stream.cancel()
    wait_until(lambda: client.status().waiting == 500)
    client.resume()
    show(f"{threads} threads with 1,000 open streams")
    assert threads < 50 + 4 * os.cpu_count() and refusals == [Code.RESOURCE_EXHAUSTED] * 2
    assert all(tokens(stream) == expected for stream in streams[1::2])


def test_a_client_that_vanishes_frees_its_pages(client):
    with grpc.insecure_channel(client.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        stream = call(client, channel=channel, stream=True, max_tokens=None, n=64)
        next(stream)
        client.pause()
        assert client.status().used_pages > 0
    wait_until(lambda: client.status().used_pages == client.status().waiting == 0)
    client.resume()


def test_a_client_that_reads_nothing_holds_nobody_up(client):
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(client.address, narrow) as channel:
        finished = client.status().finished_samples
        stream = call(client, channel=channel, stream=True, max_tokens=100, n=8, return_routed_experts=True)
        wait_until(lambda: client.status().finished_samples == finished + 8)
        parts = outputs(stream)
    assert [token for part in parts if part.index == 0 for token in part.token_ids] == tokens(
        call(client, max_tokens=100)
    )
    assert len(parts) < 8 * 100


def test_abort_keeps_the_tokens_so_far(client):
    stream = call(client, stream=True, max_tokens=None, n=64)
    first = next(stream)
    client.pause()
    assert (client.abort("other"), client.abort("mine")) == (0, 1)
    client.resume()
    parts = outputs([first, *stream])
    assert sum(bool(part.finish_reason) for part in parts) == 64 and parts[-1].finish_reason == "abort"
    kept = [token for part in parts if part.index == 0 for token in part.token_ids]
    assert kept == tokens(call(client, max_tokens=len(kept)))


def test_sleep_recomputes_running_requests(device):
    with serve(MODEL, 2, "--deterministic", device=device) as client:
        expected = tokens(call(client, max_tokens=80))
        stream = call(client, stream=True, max_tokens=80)
        first = next(stream)
        client.sleep(1)
        assert client.status().used_pages == 0
        client.wake_up("weights")
        with pytest.raises(moiety.Error, match="asleep"):
            client.generate([PROMPT])
        client.wake_up()
        assert tokens([first, *stream]) == expected
        client.sleep(2)
        client.wake_up()
        with pytest.raises(moiety.Error, match="push all base weights"):
            client.generate([PROMPT])


def test_another_instance_is_refused(client):
    stream = call(client, metadata=[("moiety-instance", "earlier")])
    assert code_of(stream) == Code.FAILED_PRECONDITION
    assert dict(stream.trailing_metadata())["moiety-instance"] == client.status().instance_id


def test_health_and_reflection_answer(client):
    channel = client.connection.channel
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == b"\x08\x01"  # SERVING
    reflect = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    assert b"moiety.v1.Engine" in next(reflect(iter([b"\x3a\x00"]), timeout=30))  # list_services


def test_a_bad_server_flag_is_refused_before_the_model_loads(tmp_path):
    key, empty, notes = (tmp_path / name for name in ("key", "empty", "notes"))
    key.write_text("key\n")
    empty.write_text("\n")
    notes.write_text("mine\n" * 100)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for flags, cause in [
            (["--host", "0.0.0.0"], "--insecure"),
            (["--host", "0.0.0.0", "--api-key-file", key], "--admin-key-file"),
            (["--admin-key-file", empty], "must hold one key"),
            (["--api-key-file", tmp_path / "missing"], "--api-key-file"),
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--ready-file", notes], "not a ready file"),
            (["--ready-file", key, "--api-key-file", key], "is a key file"),
            (["--ready-file", tmp_path / "missing/ready"], "cannot write"),
            (["--ssl-certfile", key], "--ssl-keyfile"),
            (["--ssl-certfile", key, "--ssl-keyfile", key], "PEM"),
        ]:
            status, output = run_engine("serve", "--model", tmp_path / "unread", "--port", 0, *flags)
            assert status == 1 and cause in output, output
    assert key.exists() and notes.exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_answers_open_calls_and_removes_the_ready_file(ranks, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "1")  # Open MPI's default.
    with serve(MODEL, ranks) as client:
        ready = Path(client.process.args[client.process.args.index("--ready-file") + 1])
        client.pause()
        stream = call(client)
        wait_until(lambda: client.status().waiting == 1)
        client.process.terminate()
        assert "shutting down" in outputs(stream)[0].error.message
        assert client.process.wait(60) == 0 or ranks > 1  # A signalled mpirun has a status of its own.
        assert not ready.exists()


def test_a_client_waits_for_a_quiet_engine_but_not_for_a_silent_one(monkeypatch):
    monkeypatch.setattr(moiety.connection, "_SILENT_SECONDS", 4.5)
    with serve(MODEL, 1) as client:
        client.pause()
        stream = call(client)
        time.sleep(7)
        assert not stream.done()
        client.process.send_signal(signal.SIGSTOP)
        try:
            assert code_of(stream) == Code.UNAVAILABLE
        finally:
            client.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("rank, busy", [(1, True), (1, False), (0, False)])
def test_a_lost_rank_ends_the_job(number, rank, busy):
    with serve(MODEL, 2, "--rank-timeout", 4) as client:
        children = subprocess.check_output(["pgrep", "-P", str(client.process.pid)], text=True).split()
        [victim] = [
            int(pid) for pid in children if b"PMIX_RANK=%d\0" % rank in Path(f"/proc/{pid}/environ").read_bytes()
        ]
        if not busy:
            client.pause()
        stream = call(client, max_tokens=None, n=512)
        wait_until(lambda: client.status().waiting > 0)
        os.kill(victim, number)
        try:  # An idle rank 0 lives to say so itself.
            assert outputs(stream)[-1].error.code == Code.UNAVAILABLE.value[0]
        except grpc.RpcError as error:
            assert error.code() == Code.UNAVAILABLE
        assert client.process.wait(30) != 0
    assert re.search(rf"rank {rank} (on \S+ has been silent|with PID .* signal 9)", client.output), client.output
