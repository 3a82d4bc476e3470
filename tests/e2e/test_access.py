"""Keys, users and certificates, on every call of every host's endpoint."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

import moiety
from moiety.bundled import FRENCH_ADAPTER, MODEL
from moiety.v1 import engine_pb2, weights_pb2, weights_pb2_grpc
from rig.engine import serve

Code = grpc.StatusCode
KEYS = dict(api_key="api-secret", admin_key="admin-secret")
OPEN_TO_API_KEY = {"Generate", "Abort", "Status", "ListAdapters", "ExpertLoads", "ExpertMap"}
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH = "/grpc.health.v1.Health/Check"
ABORT_ALL = engine_pb2.AbortRequest(all=True).SerializeToString()
# Becomes another user, makes the calls of argv[2] with plain gRPC, and prints how each ended. The channel, which
# connects only at its first call, is made beforehand: it imports modules that the other user may be unable to read.
OTHER_USER = """
import json, os, sys
import grpc

address, calls = sys.argv[1], json.loads(sys.argv[2])
outcomes = []
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    os.setuid(54321)
    for path, message, key in calls:
        metadata = [("authorization", f"Bearer {key}")] if key else []
        try:
            list(channel.stream_stream(path)(iter([bytes.fromhex(message)]), metadata=metadata, timeout=60))
            outcomes.append(["OK", ""])
        except grpc.RpcError as error:
            outcomes.append([error.code().name, error.details()])
print(json.dumps(outcomes))
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become a second user")


def methods_of(channel):
    """The path of every call that the server's reflection lists, but for gRPC's own."""
    reflect = channel.stream_stream(REFLECTION)

    def ask(number, text):
        """A request with one field. The answer's last field is a list of texts, or of messages."""
        [response] = reflect(iter([bytes([number << 3 | 2, len(text)]) + text]), timeout=30)
        return fields(fields(response)[-1])

    paths = []
    for [service] in map(fields, ask(7, b"")):  # list_services
        if not service.startswith(b"grpc."):
            file = descriptor_pb2.FileDescriptorProto.FromString(ask(4, service)[0])  # file_containing_symbol
            [described] = [entry for entry in file.service if f"{file.package}.{entry.name}" == service.decode()]
            paths += [f"/{service.decode()}/{method.name}" for method in described.method]
    return paths


def fields(message):
    return [field.data for field in UnknownFieldSet(Empty.FromString(message))]


def code(channel, path, key, message=b"", metadata=(), **options):
    metadata = [*metadata] if key is None else [*metadata, ("authorization", f"Bearer {key}")]
    try:
        list(channel.stream_stream(path)(iter([message]), metadata=metadata, timeout=60, **options))
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def as_other_user(address, calls):
    """Makes calls, each a path, a message and a key, and returns the name of each one's code, and its details."""
    calls = json.dumps([(path, message.hex(), key) for path, message, key in calls])
    return json.loads(subprocess.check_output([sys.executable, "-c", OTHER_USER, address, calls], timeout=120))


def assert_guarded(channel, paths):
    for path in paths:
        for key in (None, "", "wrong", "admin-secre", "admin-secretadmin-secret"):
            assert code(channel, path, key) == Code.UNAUTHENTICATED, (path, key)
        refused = code(channel, path, "api-secret") == Code.PERMISSION_DENIED
        assert refused == (path.rpartition("/")[2] not in OPEN_TO_API_KEY), path
        assert code(channel, path, "admin-secret") not in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED), path


def test_every_rpc_refuses_a_missing_or_wrong_key():
    with serve(MODEL, 1, **KEYS) as client:
        paths = methods_of(client.connection.channel)
        assert len(paths) >= 21 and OPEN_TO_API_KEY < {path.rpartition("/")[2] for path in paths}
        assert_guarded(client.connection.channel, paths)
        with moiety.Client(client.address, api_key="\ufeffapi-secret\r\n") as user:
            with pytest.raises(moiety.Error, match="not the API key"):
                user.abort()
    assert "secret" not in client.output


def test_every_rpc_refuses_a_call_for_another_instance():
    with serve(MODEL) as client:
        channel = client.connection.channel
        for path in methods_of(channel):
            call = channel.stream_stream(path)(iter([b""]), metadata=[("moiety-instance", "earlier")], timeout=60)
            assert call.code() == Code.FAILED_PRECONDITION, path
            assert dict(call.trailing_metadata())["moiety-instance"] == client.status().instance_id, path


def test_a_call_without_a_key_is_refused_before_its_message_is_read():
    with serve(MODEL, 1, **KEYS) as client:
        channel, done = client.connection.channel, threading.Event()
        paths = methods_of(channel)
        for path in [*paths, "/moiety.v1.Engine/NotYetWritten"]:  # The message never comes.
            call = channel.stream_stream(path)(iter(done.wait, True), timeout=30)
            assert call.code() == Code.UNAUTHENTICATED, path
        done.set()

        def peak_mib():
            return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{client.process.pid}/status").read_text())[1]) / 1024

        before, tiny_entries = peak_mib(), b"\x0a\x00" * (16 << 20)
        for path in ("/moiety.v1.Engine/Generate", "/moiety.v1.Weights/BeginPush"):
            assert code(channel, path, None, tiny_entries) == Code.UNAUTHENTICATED
        assert code(channel, HEALTH, None, tiny_entries, compression=grpc.Compression.Gzip) == Code.UNAUTHENTICATED
        assert peak_mib() - before < 32
        assert code(channel, HEALTH, None) == Code.OK


@needs_root
@pytest.mark.parametrize("flags", [[], ["--insecure"]])
def test_without_keys_only_the_engines_user_administers_it(flags):
    with serve(MODEL, 1, *flags) as client:
        paths = methods_of(client.connection.channel)
        generate = engine_pb2.GenerateRequest(prompts=[dict(token_ids=[5])], max_tokens=1).SerializeToString()
        calls = [(path, b"", "made-up") for path in paths]
        calls += [("/moiety.v1.Engine/Abort", ABORT_ALL, None), ("/moiety.v1.Engine/Generate", generate, None)]
        *outcomes, abort_all, generated = as_other_user(client.address, calls)
        refused = {path for path, (name, _) in zip(paths, outcomes, strict=True) if name == "PERMISSION_DENIED"}
        assert refused == {path for path in paths if path.rpartition("/")[2] not in OPEN_TO_API_KEY}
        assert abort_all[0] == "PERMISSION_DENIED" and "another user's" in abort_all[1]
        assert "--admin-key-file" in abort_all[1] and generated[0] == "OK" and not client.status().paused


def test_without_keys_the_engines_user_needs_none_but_does_not_lend_that_right():
    with serve(MODEL) as launched, moiety.Client(launched.address) as client:
        assert client.push_adapter("policy", FRENCH_ADAPTER) == 1
        forwarded = [("moiety-forwarded", "1")]
        with grpc.insecure_channel(client.address, [("grpc.enable_http_proxy", 0)]) as plain:
            for path, message in [("/moiety.v1.Engine/Abort", ABORT_ALL), ("/moiety.v1.Engine/Resume", b"")]:
                assert code(plain, path, None, message) == Code.OK
                assert code(plain, path, None, message, forwarded) == Code.PERMISSION_DENIED
            assert code(plain, "/moiety.v1.Engine/Status", None, b"", forwarded) == Code.OK


@needs_root
def test_another_user_administers_with_the_admin_key():
    with serve(MODEL, 1, **KEYS) as client:
        calls = [("/moiety.v1.Engine/Pause", b"", "admin-secret"), (HEALTH, b"", None)]
        calls += [(REFLECTION, b"\x3a\x00", "api-secret"), (REFLECTION, b"\x3a\x00", None)]
        assert [name for name, _ in as_other_user(client.address, calls)] == ["OK", "OK", "OK", "UNAUTHENTICATED"]
        assert client.status().paused


def test_an_engine_that_cannot_see_its_peers_users_refuses_admin_calls(tmp_path, monkeypatch):
    if subprocess.run("unshare --mount true", shell=True, capture_output=True).returncode != 0:
        pytest.skip("needs the right to make a mount namespace")
    hide = 'mount -t tmpfs none /proc/$$/net && exec "$0" "$@"'
    wrapper = tmp_path / "moiety"
    wrapper.write_text(f'#!/bin/sh\nexec unshare --mount sh -c \'{hide}\' "$ENGINE" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("ENGINE", os.environ["MOIETY_BIN"])
    monkeypatch.setenv("MOIETY_BIN", str(wrapper))
    with serve(MODEL) as client:
        assert client.generate([[5]], max_tokens=1)
        with pytest.raises(moiety.Error, match=r"cannot find this connection's user.*--admin-key-file"):
            client.pause()


def test_a_key_that_is_not_the_certificates_is_refused_before_the_model_loads(certificate, tmp_path):
    other = tmp_path / "other.pem"
    subprocess.run([*"openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out".split(), other], check=True)
    with pytest.raises(moiety.Error, match="is the key of --ssl-certfile"):
        serve(tmp_path, 1, "--ssl-certfile", certificate[0], "--ssl-keyfile", other)


@pytest.mark.parametrize("hosts", [1, 2])
def test_every_host_wants_the_same_keys_and_certificate(hosts, certificate, request):
    if hosts > 1:
        request.getfixturevalue("two_hosts")
    cert, key = certificate
    mutual = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    direct = [("grpc.enable_http_proxy", 0)]
    with serve(MODEL, 1 if hosts == 1 else 4, *flags, credentials=mutual, **KEYS) as client:
        client.push_adapter("french", FRENCH_ADAPTER)  # Under TLS, the default is shared memory where it can be.
        assert client.last_push.shared_bytes > 0
        client.push_adapter("french", FRENCH_ADAPTER, transport="grpc")
        assert client.last_push.shared_bytes == 0
        assert len(client.generate([[5]], adapter="french", max_tokens=4, ignore_eos=True)[0].token_ids) == 4

        begin = weights_pb2_grpc.WeightsStub(client.connection.channel).BeginPush
        begun = client.connection.call(begin, weights_pb2.BeginPushRequest(base={}, more_tensors=True))
        assert len(begun.hosts) == hosts
        address, upload = begun.hosts[-1].address or client.address, "/moiety.v1.Staging/Upload"
        with client.connection.open_channel(address) as channel:
            assert hosts == 1 or methods_of(channel) == [upload]
            assert_guarded(channel, [upload])
        uncertified = grpc.secure_channel(address, grpc.ssl_channel_credentials(cert.read_bytes()), direct)
        for stranger in (uncertified, grpc.insecure_channel(address, direct)):
            with stranger:
                assert code(stranger, upload, "admin-secret") == Code.UNAVAILABLE
