"""Streams one batch of tensors at a time to every host, over several connections each."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import grpc
from tqdm import tqdm

from moiety.connection import Connection
from moiety.errors import Error
from moiety.push import chunks
from moiety.push.manifest import Part
from moiety.v1 import weights_pb2

TRANSPORTS = ("auto", "grpc", "shared_memory")
CHUNK_BYTES = 2 << 20
_BYTES_PER_CONNECTION = 8 << 20  # Less than this is not worth another.
_UPLOAD = "/moiety.v1.Staging/Upload"


class Uploader:
    def __init__(self, connection: Connection, transport: str, connections: int, progress: bool | None) -> None:
        self.sent_bytes = 0
        self.shared_bytes = 0
        self._connection = connection
        self._transport = transport
        self._connections = connections
        self._channels: dict[tuple[int, int], grpc.Channel] = {}
        self._threads: list[threading.Thread] = []
        self._files: list[int] = []
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._closed = False
        self._progress = progress
        self._bar: Any = None

    def start(self, push: weights_pb2.BeginPushResponse, parts: list[Part]) -> None:
        """Returns at once. The batch before must have been waited for."""
        declared = push.declaration
        for index, (host, layout) in enumerate(zip(push.hosts, declared.hosts, strict=True)):
            offsets = list(layout.offsets)
            wanted = [part for part in parts if offsets[part.tensor] >= 0]
            size = sum(len(part.data) for part in wanted)
            if size == 0:
                continue
            encode = self._encoder(push.push_id, declared.first_tensor, layout.memory, offsets, size)
            self._expect(size)
            queue = chunks.cut(wanted, CHUNK_BYTES)
            for number in range(min(self._connections, -(-size // _BYTES_PER_CONNECTION))):
                if (index, number) not in self._channels:
                    self._channels[index, number] = self._connection.open_channel(host.address or None)
                stream = (self._channels[index, number], self._messages(queue, encode), host.address)
                self._threads.append(threading.Thread(target=self._send, args=stream, daemon=True))
                self._threads[-1].start()

    def wait(self) -> None:
        while self._threads:
            self._threads[-1].join()
            self._threads.pop()
        if self._failure is not None:
            raise self._failure
        self._close_files()

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.values():
            channel.close()
        for thread in self._threads:
            thread.join()
        self._close_files()
        if self._bar is not None:
            self._bar.close()

    def _encoder(
        self, push_id: str, first_tensor: int, memory: weights_pb2.SharedMemory, offsets: Sequence[int], size: int
    ) -> Callable[[list[chunks.Piece]], bytes]:
        file = None if self._transport == "grpc" else chunks.open_shared(memory)
        if file is None:
            if self._transport == "shared_memory":
                raise Error("shared memory needs the engine on this host, under this user and in this PID namespace")
            return partial(chunks.encode, push_id, first_tensor)
        self._files.append(file)
        self.shared_bytes += size
        return partial(self._write_shared, push_id, first_tensor, file, offsets)

    def _write_shared(
        self, push_id: str, first_tensor: int, file: int, offsets: Sequence[int], chunk: list[chunks.Piece]
    ) -> bytes:
        # gRPC's thread can outlive its call, and must never write to a descriptor that has since been reused.
        with self._lock:
            if self._closed:
                raise Error("the push has ended", grpc.StatusCode.CANCELLED)
            own = os.dup(file)
        try:
            return chunks.write_shared(push_id, first_tensor, chunk, own, offsets)
        except OSError as error:
            raise Error(f"cannot write to the engine's staging memory: {error}", grpc.StatusCode.ABORTED) from None
        finally:
            os.close(own)

    def _close_files(self) -> None:
        with self._lock:
            while self._files:
                os.close(self._files.pop())

    def _expect(self, size: int) -> None:
        if self._bar is not None:
            self._bar.total += size
        elif self._progress is not False:
            # Unasked, it shows on a terminal once a push has taken a second.
            hidden, delay = (False, 0) if self._progress else (None, 1)
            self._bar = tqdm(
                desc="Pushing", total=size, unit="B", unit_scale=True, leave=False, disable=hidden, delay=delay
            )

    def _messages(
        self, queue: Iterator[list[chunks.Piece]], encode: Callable[[list[chunks.Piece]], bytes]
    ) -> Iterator[bytes]:
        try:
            while self._failure is None and not self._closed:
                with self._lock:
                    chunk = next(queue, None)
                if chunk is None:
                    return
                message, size = encode(chunk), chunks.size_of(chunk)
                with self._lock:
                    self.sent_bytes += size
                    if self._bar is not None:
                        self._bar.update(size)
                yield message
        except Exception as error:  # gRPC would log it and report a bare UNKNOWN.
            self._failure = self._failure or error

    def _send(self, channel: grpc.Channel, messages: Iterator[bytes], address: str) -> None:
        try:
            self._connection.call(channel.stream_unary(_UPLOAD), messages)
        except Exception as error:
            if address and isinstance(error, Error) and error.code == grpc.StatusCode.UNAVAILABLE:
                error = Error(f"cannot send to the engine's host at {address}: {error.message}", error.code)
            self._failure = self._failure or error
