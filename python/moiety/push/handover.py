"""Hands tensors on a GPU to an engine of this host by CUDA IPC.

They are first gathered in one allocation of our own: opening a handle takes a fraction of a millisecond, an adapter
lies in a thousand of PyTorch's allocations, and its expandable segments have no handle at all.
"""

import ctypes
import functools
import sys
import threading
from typing import Any

import grpc

from moiety.errors import Error
from moiety.push import chunks
from moiety.push.bundles import Bundle

_MOST_BYTES = 2 << 30
_LEAST_BYTES = 16 << 20
_CHUNKS_PER_WINDOW = 8  # The engine reads one while the next is gathered.
_HANDLE_BYTES = 64


def require_cuda() -> None:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        raise Error('transport="cuda_ipc" takes PyTorch tensors on a GPU, and this process has none')


def gpu_of(data: Any) -> int | None:
    """The number of the GPU that holds the bytes of a `Part`, if one does."""
    tensor = data.like if isinstance(data, Bundle) else data
    return int(tensor.get_device()) if getattr(tensor, "is_cuda", False) else None


class Window:
    """The allocation, for as many of `size` bytes as the GPU can spare. Any thread may call."""

    def __init__(self, gpu: int, size: int) -> None:
        self._memory = _DeviceMemory(gpu)
        room = min(_MOST_BYTES, max(self._memory.free_bytes() // 2, _LEAST_BYTES))
        self.chunk_bytes = room // _CHUNKS_PER_WINDOW
        self._size = min(room, size)
        self._handle = self._memory.allocate(self._size)
        self._used = 0
        self._lock = threading.Lock()

    def loads(self, queue: list[list[chunks.Piece]]) -> list[list[list[chunks.Piece]]]:
        """Cuts chunks into lists that fit. Call `rewind` once the engine has taken one."""
        loads: list[list[list[chunks.Piece]]] = []
        left = 0
        for chunk in queue:
            size = chunks.size_of(chunk)
            if size > left:
                loads.append([])
                left = self._size
            loads[-1].append(chunk)
            left -= size
        return loads

    def rewind(self) -> None:
        self._used = 0

    def encode(self, push_id: str, first_tensor: int, chunk: list[chunks.Piece]) -> bytes:
        """Gathers the bytes, and returns a serialised `Chunk` that says where they are."""
        message = chunks.header(push_id, first_tensor, chunk)
        # gRPC's thread can outlive its call, and must never write to memory that has since been freed.
        with self._lock:
            if not self._handle:
                raise Error("the push has ended", grpc.StatusCode.CANCELLED)
            message.device.cuda_ipc_handle, message.device.offset = self._handle, self._used
            for piece in chunk:
                self._memory.write(self._used, piece.data.joined() if isinstance(piece.data, Bundle) else piece.data)
                self._used += len(piece.data)
            self._memory.wait()
        serialised: bytes = message.SerializeToString()
        return serialised

    def close(self) -> None:
        with self._lock:
            self._handle = b""
            self._memory.free()


class _DeviceMemory:
    """Copies go on the calling thread's PyTorch stream, so that PyTorch may reuse their sources at once."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._address = ctypes.c_uint64()

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size: int) -> bytes:
        """Returns the IPC handle."""
        handle = ctypes.create_string_buffer(_HANDLE_BYTES)
        # A small allocation would share its block, and so its handle's memory, with others.
        self._call("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(size + -size % (2 << 20)))
        try:
            self._call("cuIpcGetMemHandle", handle, self._address)
        except Error:
            self.free()
            raise
        return handle.raw

    def write(self, offset: int, data: Any) -> None:
        target, source = ctypes.c_uint64(self._address.value + offset), ctypes.c_uint64(data.data_ptr())
        self._call("cuMemcpyDtoDAsync_v2", target, source, ctypes.c_size_t(len(data)), self._stream())

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream())

    def free(self) -> None:
        self._call("cuMemFree_v2", self._address)

    def _stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(sys.modules["torch"].cuda.current_stream(self._gpu).cuda_stream)

    def _call(self, function: str, *arguments: Any) -> None:
        _check("cuCtxSetCurrent", _primary_context(self._gpu))  # Only threads that a push has started come here.
        _check(function, *arguments)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    """The one that PyTorch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check("cuDeviceGet", ctypes.byref(device), gpu)
    _check("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _check(function: str, *arguments: Any) -> None:
    if result := getattr(_driver(), function)(*arguments):
        reason = ctypes.c_char_p()
        _driver().cuGetErrorString(result, ctypes.byref(reason))
        message = f"cannot hand over GPU memory: {function}: {(reason.value or b'unknown error').decode()}"
        raise Error(message, grpc.StatusCode.FAILED_PRECONDITION)
