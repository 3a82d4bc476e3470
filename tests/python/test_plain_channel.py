"""The plain channel against grpcio's own server, and against peers that misbehave."""

import contextlib
import itertools
import logging
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import hpack
import pytest

from moiety.connection import Connection
from moiety.plain_channel import PlainChannel

Code = grpc.StatusCode
ENDLESS = itertools.repeat(bytes(1 << 20))
SMALL_WINDOWS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1000)]
LARGE_WINDOWS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64 << 20)]  # With frames of 16 KiB.


@contextlib.contextmanager
def serving(take, options=()):
    handler = grpc.method_handlers_generic_handler("S", {"Take": grpc.stream_unary_rpc_method_handler(take)})
    server = grpc.server(ThreadPoolExecutor(4), [handler], options=[("grpc.max_receive_message_length", -1), *options])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def peer(answer):
    """Reads a little, and then sends `answer` and hangs up; with None it stays silent."""
    ended = threading.Event()

    def run():
        with listener.accept()[0] as accepted:
            accepted.recv(100)
            ended.wait() if answer is None else accepted.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(run)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            ended.set()


def send(channel, messages, metadata=(), method="/S/Take"):
    channel.stream_unary(method)(messages, metadata=metadata)


def failure_of(*arguments, **options):
    with pytest.raises(grpc.RpcError) as failure:
        send(*arguments, **options)
    return failure.value


@pytest.mark.parametrize("options", [(), SMALL_WINDOWS, LARGE_WINDOWS], ids=["growing", "small", "large"])
def test_any_messages_arrive_whole_and_in_order(options):
    rng, received = random.Random(0), {}

    def take(messages, context):
        received[dict(context.invocation_metadata())["call"]] = list(messages)
        return b""

    sizes = [[int(2 ** rng.uniform(-1, 21)) for _ in range(rng.randint(0, 12))] for _ in range(12)]
    sizes += [[], [0], [16_379, 16_384, 65_530], [1, 9 << 20, 9 << 20]]
    sent = {str(call): [rng.randbytes(size) for size in each] for call, each in enumerate(sizes)}
    with serving(take, options) as address, ThreadPoolExecutor(3) as pool:
        channel = PlainChannel(address, 60)
        list(pool.map(lambda call: send(channel, sent[call], (("call", call),)), sent))
    assert received == sent


@pytest.mark.parametrize("read", [0, 1, 9])
def test_a_refusal_ends_the_sending_and_keeps_its_words(read):
    words = 'tensor "größe" is 100% wrong\n%41 ' + "x" * 3000

    def take(messages, context):
        list(itertools.islice(messages, read))
        context.set_trailing_metadata([("moiety-instance", "other")])
        context.abort(Code.DATA_LOSS, words)

    with serving(take) as address:
        failure = failure_of(PlainChannel(address, 60), ENDLESS)
        assert (failure.code(), failure.details()) == (Code.DATA_LOSS, words)
        assert ("moiety-instance", "other") in failure.trailing_metadata()
        assert failure_of(PlainChannel(address, 60), ENDLESS, method="/S/Other").code() == Code.UNIMPLEMENTED


def test_headers_stay_out_of_the_log_and_other_users_of_hpack_in(caplog):
    caplog.set_level(logging.DEBUG)
    with serving(lambda messages, context: b"".join(messages)) as address:
        send(PlainChannel(address, 60), [b"1"], (("authorization", "Bearer key-for-the-test"),))
    assert not [record for record in caplog.records if record.name.startswith(("hpack", "h2"))]
    hpack.Encoder().encode({"another": "header"})
    assert "another" in caplog.text


def test_closing_breaks_the_call_off_for_both_sides():
    started, ended = threading.Event(), threading.Event()

    def take(messages, context):
        context.add_callback(ended.set)
        started.set()
        ended.wait(60)
        return b""

    with serving(take) as address, ThreadPoolExecutor(1) as pool:
        channel = PlainChannel(address, 60)
        call = pool.submit(failure_of, channel, ENDLESS)
        assert started.wait(30)
        channel.close()
        assert call.result(30).code() == Code.CANCELLED and ended.wait(30)
        assert failure_of(channel, []).code() == Code.CANCELLED


def test_waits_for_a_quiet_server_but_not_for_a_silent_one():
    def take(messages, context):
        time.sleep(2.5)
        received.extend(messages)
        return b""

    received, pings = [], [("grpc.http2.max_ping_strikes", 0)]
    with serving(take, pings) as address:
        send(PlainChannel(address, 2), [b"late"])
    assert received == [b"late"]
    with peer(None) as address:
        failure = failure_of(PlainChannel(address, 0.3), ENDLESS)
    assert failure.code() == Code.UNAVAILABLE and "silent" in failure.details()


def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body


SETTINGS = frame(4, 0, 0)
NOT_GRPC = {
    "nothing": b"",
    "http1": b"HTTP/1.1 400 Bad Request\r\n\r\n",
    "no status": SETTINGS + frame(1, 5, 1, b"\x88"),  # ":status: 200", and the end of the stream.
    "reset": SETTINGS + frame(3, 0, 1, bytes(4)),
    "goaway": SETTINGS + frame(7, 0, 0, bytes(8)),
    "bad headers": SETTINGS + frame(1, 5, 1, b"\xff\xff\xff"),
    "bad frame": SETTINGS + frame(8, 0, 0, b"\0"),
}


@pytest.mark.parametrize("answer", NOT_GRPC)
@pytest.mark.parametrize("messages", [[], ENDLESS], ids=["none", "endless"])
def test_nothing_but_an_ok_status_is_a_success(answer, messages):
    with peer(NOT_GRPC[answer]) as address:
        assert failure_of(PlainChannel(address, 60), messages).code() == Code.UNAVAILABLE


def test_a_port_that_nobody_listens_on():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        failure = failure_of(PlainChannel(f"127.0.0.1:{reserved.getsockname()[1]}", 60), [])
    assert failure.code() == Code.UNAVAILABLE and "refused" in failure.details()


def test_grpcio_keeps_tls_and_its_own_schemes():
    """No channel connects before its first call."""

    def is_plain(address, **options):
        with contextlib.closing(Connection(address, **options)) as connection:
            with contextlib.closing(connection.open_upload_channel()) as channel:
                return isinstance(channel, PlainChannel)

    assert all(map(is_plain, ["localhost:1", "127.0.0.1:50051", "[::1]:50051"]))
    assert not any(map(is_plain, ["unix:1", "dns:///localhost:1", "ipv4:127.0.0.1:1", "localhost"]))
    assert not is_plain("localhost:1", credentials=grpc.ssl_channel_credentials())
