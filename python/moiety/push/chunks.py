"""Cuts tensors into chunks, and turns those into messages with one copy that leaves the interpreter's lock free."""

import ctypes
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from moiety.push.bundles import Bundle
from moiety.push.manifest import Part
from moiety.push.tensors import Runs, copy_bytes
from moiety.v1 import weights_pb2

_MAX_EXTENTS = 4096
_DATA_TAG = bytes([weights_pb2.Chunk.DATA_FIELD_NUMBER << 3 | 2])
_PADDING = bytes([weights_pb2.Chunk.WRITTEN_FIELD_NUMBER << 3, False])  # So that the data starts 8 bytes in.
_CHECKSUM_TAG = bytes([weights_pb2.Chunk.CHECKSUM_FIELD_NUMBER << 3 | 1])

# gRPC takes only `bytes`, and CPython's C API is the one way to fill a new one in place.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


class Piece(NamedTuple):
    tensor: int  # Within the manifest.
    runs: Runs
    data: Any


def cut(parts: Iterable[Part], chunk_bytes: int) -> Iterator[list[Piece]]:
    """Small tensors share a chunk, and large ones take several."""
    chunk: list[Piece] = []
    size = 0
    for part in parts:
        for piece in _pieces(part, chunk_bytes):
            length = len(piece.data)
            if chunk and (size + length > chunk_bytes or len(chunk) == _MAX_EXTENTS):
                yield chunk
                chunk, size = [], 0
            chunk.append(piece)
            size += length
    if chunk:
        yield chunk


def size_of(chunk: list[Piece]) -> int:
    return sum(piece.runs.size * piece.runs.number for piece in chunk)


def header(push_id: str, first_tensor: int, chunk: list[Piece]) -> weights_pb2.Chunk:
    message = weights_pb2.Chunk(push_id=push_id)
    for tensor, (offset, size, number, stride), data in chunk:
        tensor += first_tensor
        if isinstance(data, Bundle):
            message.extents.add(tensor=tensor, whole_tensors=number)
        else:
            message.extents.add(tensor=tensor, offset=offset, size=size, repeats=number - 1, stride=stride)
    return message


def encode(push_id: str, first_tensor: int, chunk: list[Piece]) -> bytes:
    """A serialised `Chunk` that holds its bytes."""
    _keep_freed_pages()
    size = size_of(chunk)
    head = _PADDING + _DATA_TAG + _wide_varint(size)
    tail = header(push_id, first_tensor, chunk).SerializeToString() + _CHECKSUM_TAG
    end = len(head) + size
    total = end + len(tail) + 8
    message: bytes = _new_bytes(None, total)
    view = _view_memory(message, total, _PYBUF_WRITE)
    view[: len(head)] = head
    data = view[len(head) : end]
    _pack(chunk, data)
    view[end:] = tail + _hash(data).to_bytes(8, "little")
    return message


def write_shared(push_id: str, first_tensor: int, chunk: list[Piece], file: int, offsets: Sequence[int]) -> bytes:
    """Writes the bytes into the engine's memory, and returns a serialised `Chunk` that says so."""
    if len(chunk) == 1 and isinstance(chunk[0].data, np.ndarray):
        data = chunk[0].data.data
    else:
        data = np.empty(size_of(chunk), np.uint8).data
        _pack(chunk, data)
    message = header(push_id, first_tensor, chunk)
    message.written, message.checksum = True, _hash(data)
    for start, end in _places(chunk, offsets):
        while start < end:
            written = os.pwrite(file, data[: end - start], start)
            data, start = data[written:], start + written
    serialised: bytes = message.SerializeToString()
    return serialised


def is_local(memory: weights_pb2.SharedMemory) -> bool:
    """Whether its owner runs on this host, in this PID namespace, and lets this process see its memory."""
    try:
        return os.readlink(f"/proc/{memory.pid}/fd/{memory.fd}").startswith(f"/memfd:{memory.name}")
    except OSError:
        return False


def open_shared(memory: weights_pb2.SharedMemory) -> int | None:
    """A descriptor of the engine's staging memory, if this process is on its host and may open it."""
    if not is_local(memory):
        return None
    try:
        file = os.open(f"/proc/{memory.pid}/fd/{memory.fd}", os.O_WRONLY)
    except OSError:
        return None
    # The engine may have closed it and used the number again in between.
    if os.readlink(f"/proc/self/fd/{file}").startswith(f"/memfd:{memory.name}"):
        return file
    os.close(file)
    return None


@functools.cache
def _keep_freed_pages() -> None:
    """Fresh pages for each message, and for gRPC's copy of it, would cost more than all the copying.

    glibc keeps freed memory up to twice the largest block that it has unmapped, counting those under 32 MiB.
    """
    bytes(31 << 20)


def _pieces(part: Part, limit: int) -> Iterator[Piece]:
    if isinstance(part.data, Bundle):
        step = max(limit // part.data.each, 1)
        for first in range(0, len(part.data.members), step):
            some = part.data.some(first, step)
            yield Piece(part.tensor + first, Runs(0, some.each, len(some.members)), some)
        return
    start = 0
    for runs in _split(part.runs, limit):
        end = start + runs.size * runs.number
        yield Piece(part.tensor, runs, part.data[start:end])
        start = end


def _split(all_runs: list[Runs], limit: int) -> Iterator[Runs]:
    for runs in all_runs:
        if runs.size * runs.number <= limit:
            yield runs
        elif runs.size <= limit:
            step = limit // runs.size
            for first in range(0, runs.number, step):
                yield Runs(runs.offset + first * runs.stride, runs.size, min(step, runs.number - first), runs.stride)
        else:
            for number in range(runs.number):
                for start in range(0, runs.size, limit):
                    yield Runs(runs.offset + number * runs.stride + start, min(limit, runs.size - start))


def _places(chunk: list[Piece], offsets: Sequence[int]) -> list[list[int]]:
    """The chunk's [start, end] in the engine's memory, with neighbours joined."""
    places: list[list[int]] = []
    for tensor, runs, data in chunk:
        for number in range(runs.number):
            if isinstance(data, Bundle):
                start = offsets[tensor + number]
            else:
                start = offsets[tensor] + runs.offset + number * runs.stride
            if places and places[-1][1] == start:
                places[-1][1] += runs.size
            else:
                places.append([start, start + runs.size])
    return places


def _pack(chunk: list[Piece], target: memoryview) -> None:
    start = 0
    for piece in chunk:
        end = start + len(piece.data)
        if isinstance(piece.data, Bundle):
            piece.data.copy_to(target[start:end])
        else:
            copy_bytes(piece.data, target[start:end])
        start = end


def _hash(data: memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(data)  # Unlike the one-call form, this lets other threads run.
    return state.intdigest()


def _wide_varint(value: int) -> bytes:
    """Always five bytes."""
    return bytes([*(value >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)), value >> 28])
