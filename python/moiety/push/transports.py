"""The ways in which bytes reach one host of the engine: gRPC streams and shared memory. cuda_ipc.py has the third."""

import collections
import functools
import io
import mmap
import os
from collections.abc import Iterator

import grpc
import numpy as np

from moiety.errors import Error
from moiety.push.chunks import Chunk, Part, cut
from moiety.push.link import Job, Link
from moiety.push.tensors import Bytes
from moiety.v1 import weights_pb2

CHUNK_BYTES = 8 << 20
BYTES_PER_THREAD = 8 << 20  # Less than this is not worth another thread.
_TRANSFER_BYTES_PER_TRAINER_RANK = 1 << 30  # Only the pages that are used take memory.
# Kept from push to push, since fresh memory costs more to fault in than to fill.
_spare_buffers: collections.deque[list[io.BytesIO]] = collections.deque(maxlen=12)


def over_grpc(link: Link, parts: list[Part]) -> list[Job]:
    def messages() -> Iterator[bytes]:
        # gRPC takes only `bytes`. A BytesIO can be filled in place and then gives them without a copy, provided that
        # nobody still holds its last value. gRPC holds one message, so two buffers take turns.
        buffers = _take_buffers()
        for chunk in link.take(queue):
            buffers.reverse()
            if buffers[0].seek(0, io.SEEK_END) != chunk.size:
                buffers[0] = io.BytesIO(bytes(chunk.size))
            checksum = chunk.pack(np.frombuffer(buffers[0].getbuffer(), np.uint8))
            link.progress.note_read(chunk.size)
            yield chunk.message(link.push_id, checksum=checksum, data_follows=True).SerializeToString()
            yield buffers[0].getvalue()
        _spare_buffers.append(buffers)

    queue, threads = _share(link, parts)
    # Each stream takes two threads. More would only wait, since gRPC copies a message under the interpreter's lock.
    streams = min(threads, -(-link.threads // 2))
    return [functools.partial(link.stream, messages(), number) for number in range(streams)]


def through_shared_memory(link: Link, parts: list[Part]) -> list[Job]:
    """Each thread fills a place of its own in the transfer memory, has the engine copy it, and fills it again.

    So those pages stay warm, and the trainer never maps the memory from which the engine serves.
    """

    def send(offset: int) -> None:
        place = _map(link.memory, offset, size)
        for chunk in link.take(queue):
            checksum = chunk.pack(place)
            link.progress.note_read(chunk.size)
            link.call(chunk.message(link.push_id, checksum=checksum, transfer_offset=offset))

    queue, threads = _share(link, parts)
    size = -(-max(chunk.size for chunk in queue) // mmap.PAGESIZE) * mmap.PAGESIZE
    start = link.trainer_rank * _TRANSFER_BYTES_PER_TRAINER_RANK
    return [functools.partial(send, start + number * size) for number in range(threads)]


def is_local(memory: weights_pb2.SharedMemory, path: str = "") -> bool:
    """Whether this process can open it: its owner runs on this host, in this PID namespace and as this user."""
    path = path or f"/proc/{memory.pid}/fd/{memory.fd}"
    try:
        return os.readlink(path).startswith(f"/memfd:{memory.name}") and os.access(path, os.W_OK)
    except OSError:
        return False


def _take_buffers() -> list[io.BytesIO]:
    try:
        return _spare_buffers.pop()
    except IndexError:
        return [io.BytesIO(), io.BytesIO()]


def _map(memory: weights_pb2.SharedMemory, offset: int, size: int) -> Bytes:
    try:
        with open(f"/proc/{memory.pid}/fd/{memory.fd}", "r+b", buffering=0) as file:
            if not is_local(memory, f"/proc/self/fd/{file.fileno()}"):
                raise OSError("the engine has closed it")  # And has used the descriptor for something else.
            os.posix_fallocate(file.fileno(), offset, size)  # So that a lack of memory is an error, not SIGBUS.
            return np.frombuffer(mmap.mmap(file.fileno(), size, offset=offset), np.uint8)
    except OSError as error:
        raise Error(f"cannot map the engine's shared memory: {error}", grpc.StatusCode.ABORTED) from None


def _share(link: Link, parts: list[Part]) -> tuple[collections.deque[Chunk], int]:
    """The parts as a queue of chunks, and how many threads should work on it."""
    queue = collections.deque(cut(parts, CHUNK_BYTES))
    return queue, min(link.threads, -(-sum(chunk.size for chunk in queue) // BYTES_PER_THREAD))
