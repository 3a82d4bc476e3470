"""The most that grpcio carries from one Python process on loopback.

Each connection repeats one ready-made message, to a server process of its own that drops it. So nothing is gathered,
serialised, checked or stored.
"""

import contextlib
import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

PROCESSES = multiprocessing.get_context("spawn")
CONNECTIONS = (4, 8)
MESSAGE_BYTES = (2 << 20, 8 << 20)
RUNS = 2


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


def _rate(channels: list[grpc.Channel], size: int, message_bytes: int) -> float:
    stream = [random.randbytes(message_bytes)] * max(size // len(channels) // message_bytes, 1)
    with ThreadPoolExecutor(len(channels)) as pool:
        start = time.monotonic()
        list(pool.map(lambda channel: channel.stream_unary("/Sink/Drop")(iter(stream)), channels))
        return len(channels) * len(stream) * message_bytes / (time.monotonic() - start) / 1e9


def bare_stream_rates(size: int) -> dict[str, float]:
    """GB/s for about `size` bytes, by connections and the size of a message: the best of a few runs."""
    ports = PROCESSES.Queue()
    servers = [PROCESSES.Process(target=_sink, args=(ports,)) for _ in range(max(CONNECTIONS))]
    with contextlib.ExitStack() as cleanup:
        for server in servers:
            server.start()
            cleanup.callback(server.kill)
        addresses = [f"127.0.0.1:{ports.get(timeout=120)}" for _ in servers]
        channels = [cleanup.enter_context(grpc.insecure_channel(a, [("grpc.enable_http_proxy", 0)])) for a in addresses]
        return {
            f"{count} x {message >> 20} MiB": max(_rate(channels[:count], size, message) for _ in range(RUNS))
            for count in CONNECTIONS
            for message in MESSAGE_BYTES
        }
