"""Streams one batch of tensors at a time to every host, over several connections each."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import grpc
from tqdm import tqdm

from moiety.connection import Connection
from moiety.errors import Error
from moiety.plain_channel import PlainChannel
from moiety.push import chunks, handover
from moiety.push.manifest import Part
from moiety.v1 import weights_pb2

TRANSPORTS = ("auto", "grpc", "shared_memory", "cuda_ipc")
UNSHARED = ("grpc", "cuda_ipc")
CHUNK_BYTES = 8 << 20  # The connections take turns at the interpreter's lock, and each message costs several.
_SMALL_CHUNK_BYTES = 2 << 20
_LEAST_CHUNKS = 64  # So that copying and sending overlap.
_BYTES_PER_CONNECTION = 8 << 20  # Less than this is not worth another.
_UPLOAD = "/moiety.v1.Staging/Upload"
_NOT_LOCAL = "needs the engine on this host, under this user and in this PID namespace"

_Channel = grpc.Channel | PlainChannel


def missed_staging(error: Error) -> bool:
    """Whether an upload, on any rank, did not find the push's staging. It is gone once the push has ended."""
    return error.code == grpc.StatusCode.NOT_FOUND or error.message.endswith(_NOT_LOCAL)


class Uploader:
    def __init__(self, connection: Connection, transport: str, connections: int, progress: bool | None) -> None:
        self.sent_bytes = 0
        self.shared_bytes = 0
        self.handed_bytes = 0
        self.transport = transport
        self._connection = connection
        self._connections = connections
        self._channels: dict[tuple[str, int], _Channel] = {}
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
        hands_over = [self.transport == "cuda_ipc" and chunks.is_local(layout.memory) for layout in declared.hosts]
        if self.transport == "cuda_ipc" and not any(hands_over):
            raise Error(f"CUDA IPC {_NOT_LOCAL}")
        for index, (host, layout) in enumerate(zip(push.hosts, declared.hosts, strict=True)):
            offsets = layout.offsets
            by_gpu: dict[int | None, list[Part]] = collections.defaultdict(list)
            for part in parts:
                if offsets[part.tensor] >= 0 and len(part.data):
                    by_gpu[handover.gpu_of(part.data) if hands_over[index] else None].append(part)
            for gpu, wanted in by_gpu.items():
                size = sum(len(part.data) for part in wanted)
                self._expect(size)
                if gpu is not None:
                    self.handed_bytes += size
                    channel = self._channel(host.address, 0)
                    self._spawn(partial(self._hand_over, channel, push, gpu, wanted, size), host.address)
                    continue
                encode = self._encoder(push.push_id, declared.first_tensor, layout.memory, offsets, size)
                queue = chunks.cut(wanted, min(CHUNK_BYTES, max(size // _LEAST_CHUNKS, _SMALL_CHUNK_BYTES)))
                for number in range(min(self._connections, -(-size // _BYTES_PER_CONNECTION))):
                    self._spawn(partial(self._send, self._channel(host.address, number), queue, encode), host.address)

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
        with self._lock:
            self._failure = None  # Its traceback holds this object and the tensors.
        self._close_files()
        if self._bar is not None:
            self._bar.close()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            if self._failure is None and not self._closed:
                self._failure = error

    def _channel(self, address: str, number: int) -> _Channel:
        if (address, number) not in self._channels:
            self._channels[address, number] = self._connection.open_channel(address or None)
        return self._channels[address, number]

    def _encoder(
        self, push_id: str, first_tensor: int, memory: weights_pb2.SharedMemory, offsets: Sequence[int], size: int
    ) -> Callable[[list[chunks.Piece]], bytes]:
        file = None if self.transport in UNSHARED else chunks.open_shared(memory)
        if file is None:
            if self.transport == "shared_memory":
                raise Error(f"shared memory {_NOT_LOCAL}")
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
            self._fail(error)

    def _send(
        self, channel: _Channel, queue: Iterator[list[chunks.Piece]], encode: Callable[[list[chunks.Piece]], bytes]
    ) -> None:
        self._connection.call(channel.stream_unary(_UPLOAD), self._messages(queue, encode))

    def _hand_over(
        self, channel: _Channel, push: weights_pb2.BeginPushResponse, gpu: int, parts: list[Part], size: int
    ) -> None:
        with contextlib.closing(handover.Window(gpu, size)) as window:
            encode = partial(window.encode, push.push_id, push.declaration.first_tensor)
            for load in window.loads(list(chunks.cut(parts, window.chunk_bytes))):
                self._send(channel, iter(load), encode)
                window.rewind()

    def _spawn(self, work: Callable[[], None], address: str) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                if address and isinstance(error, Error) and error.code == grpc.StatusCode.UNAVAILABLE:
                    error = Error(f"cannot send to the engine's host at {address}: {error.message}", error.code)
                self._fail(error)

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()
