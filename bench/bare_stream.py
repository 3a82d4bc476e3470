"""What gRPC itself carries from one Python process on loopback, to servers that drop it."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

PROCESSES = multiprocessing.get_context("spawn")
SETTINGS = ((4, 2 << 20), (8, 8 << 20))  # Connections, and the bytes of a message.

# The messages that carry a connection's share of the bytes, so many bytes each.
Messages = Callable[[memoryview, int], Iterator[bytes]]


def _protobuf(share: memoryview, size: int) -> Iterator[bytes]:
    """As a generated stub sends a buffer."""
    for start in range(0, len(share) - size + 1, size):
        yield BytesValue(value=bytes(share[start : start + size])).SerializeToString()


def _ready_made(share: memoryview, size: int) -> Iterator[bytes]:
    """One message again and again, which stays in the cache and costs nothing to make."""
    return iter([bytes(share[:size])] * (len(share) // size))


def _sink(ports: Any) -> None:
    def drop(messages: Iterator[bytes], _: object) -> bytes:
        for _ in messages:
            pass
        return b""

    handler = grpc.method_handlers_generic_handler("Sink", {"Drop": grpc.stream_unary_rpc_method_handler(drop)})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=[("grpc.max_receive_message_length", -1)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def _rate(channels: list[grpc.Channel], data: memoryview, messages: Messages, size: int) -> float:
    each = len(data) // len(channels) // size * size
    streams = [messages(data[i * each : (i + 1) * each], size) for i in range(len(channels))]
    with ThreadPoolExecutor(len(channels)) as pool:
        start = time.monotonic()
        list(pool.map(lambda channel, stream: channel.stream_unary("/Sink/Drop")(stream), channels, streams))
        return each * len(channels) / (time.monotonic() - start) / 1e9


def bare_stream_rates(size: int) -> dict[str, dict[str, float]]:
    """GB/s for about `size` random bytes, by kind of message and setting: the better of two runs."""
    size = max(size, *(connections * message for connections, message in SETTINGS))
    ports = PROCESSES.Queue()
    servers = [PROCESSES.Process(target=_sink, args=(ports,)) for _ in range(max(SETTINGS)[0])]
    with contextlib.ExitStack() as cleanup:
        for server in servers:
            server.start()
            cleanup.callback(server.kill)
        data = np.resize(np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8), size).data
        addresses = [f"127.0.0.1:{ports.get(timeout=120)}" for _ in servers]
        channels = [cleanup.enter_context(grpc.insecure_channel(a, [("grpc.enable_http_proxy", 0)])) for a in addresses]
        return {
            kind: {
                f"{count} x {message >> 20} MiB": max(
                    _rate(channels[:count], data, messages, message) for _ in range(2)
                )
                for count, message in SETTINGS
            }
            for kind, messages in (("ready_made", _ready_made), ("protobuf", _protobuf))
        }
