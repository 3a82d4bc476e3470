"""Keys and certificates, on every call of every host's endpoint."""

import grpc
import pytest
from google.protobuf import descriptor_pb2
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

import moiety
from moiety.bundled import FRENCH_ADAPTER, MODEL
from moiety.v1 import weights_pb2, weights_pb2_grpc
from rig.engine import serve

Code = grpc.StatusCode
KEYS = dict(api_key="api-secret", admin_key="admin-secret")
OPEN_TO_API_KEY = {"Generate", "Abort", "Status", "ListAdapters", "ExpertLoads", "ExpertMap"}


def methods_of(channel):
    """The path of every call that the server's reflection lists, but for gRPC's own."""
    reflect = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")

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


def code(channel, path, key):
    metadata = [] if key is None else [("authorization", f"Bearer {key}")]
    try:
        list(channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=60))
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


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
