"""The transport that hands tensors on a GPU to an engine on the same host by CUDA IPC.

The tensors are first copied into allocations of our own. Opening a handle takes a fraction of a
millisecond, an adapter lies in a thousand of PyTorch's allocations, and expandable segments have no handle at all.
PyTorch offers no such allocation, so it comes straight from the CUDA driver, which fits every build of PyTorch.
"""

import collections
import contextlib
import ctypes
import functools
import sys
from typing import Any

import grpc
import numpy as np

from moiety.errors import Error
from moiety.push.bundles import device_of
from moiety.push.chunks import Chunk, Part, cut
from moiety.push.link import Job, Link
from moiety.push.tensors import digest, shared_tensor, wait_for
from moiety.v1 import weights_pb2

CHUNK_BYTES = 128 << 20
_THREADS = 2  # One fills its buffer while the engine reads the other's.
_LEAST_FREE_BYTES = 64 << 20
_PATTERN_BYTES = 4096
_UNREACHABLE = "DEVICE_MEMORY_UNREACHABLE"


def hand_over(link: Link, parts: list[Part]) -> list[Job]:
    """The `Transport`, for parts on one GPU. Each thread fills a buffer, has the engine read it, and fills it again."""

    def send() -> None:
        with contextlib.closing(IpcBuffer(gpu, size)) as buffer:
            for chunk in link.take(queue):
                place = buffer.write(chunk)
                link.progress.note_read(chunk.size)
                link.call(chunk.message(link.push_id, device=place))

    gpu = gpu_of(parts[0].data) or 0
    room = max(free_bytes(gpu), _LEAST_FREE_BYTES) // 2
    queue = collections.deque(cut(parts, min(CHUNK_BYTES, room // _THREADS)))
    size = max(chunk.size for chunk in queue)
    return [send] * min(_THREADS, len(queue))


class IpcBuffer:
    """Memory from the CUDA driver, with its IPC handle. Only threads that a push has started may make or close one."""

    def __init__(self, gpu: int, size: int) -> None:
        size += -size % (2 << 20)  # A smaller allocation would share its block, and so its handle, with others.
        self._gpu, self._address = gpu, ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(size))
        try:
            handle = ctypes.create_string_buffer(64)
            self._call("cuIpcGetMemHandle", handle, self._address)
            self.handle = handle.raw
            # Through this attribute PyTorch wraps the memory without copying it.
            self.__cuda_array_interface__ = dict(
                shape=(size,), typestr="|u1", data=(self._address.value, False), strides=None, version=2
            )
            self._bytes = sys.modules["torch"].as_tensor(self, device=f"cuda:{gpu}")
            if self._bytes.data_ptr() != self._address.value:  # No checksum would reveal an unwritten buffer.
                message = "cannot hand over GPU memory: PyTorch has copied the IPC buffer instead of wrapping it"
                raise Error(message, grpc.StatusCode.FAILED_PRECONDITION, _UNREACHABLE)
        except BaseException:
            self.close()
            raise

    def write(self, chunk: Chunk) -> weights_pb2.DeviceMemory:
        chunk.copy_to(self._bytes)
        wait_for(self._bytes.device)
        return weights_pb2.DeviceMemory(cuda_ipc_handle=self.handle)

    def close(self) -> None:
        self._bytes = None
        self._call("cuMemFree_v2", self._address)

    def _call(self, function: str, *arguments: Any) -> None:
        _call_driver("cuCtxSetCurrent", _primary_context(self._gpu))
        _call_driver(function, *arguments)


def require_cuda() -> None:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        raise Error('transport="cuda_ipc" takes PyTorch tensors on a GPU, and this process has none')


def gpu_of(data: Any) -> int | None:
    """The number of the GPU that holds the data of a `Part`, if one does."""
    device = device_of(data)
    return int(device.index) if device is not None and device.type == "cuda" else None


def free_bytes(gpu: int) -> int:
    return int(sys.modules["torch"].cuda.mem_get_info(gpu)[0])


def release_cached_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def has_room(gpu: int) -> bool:
    return free_bytes(gpu) >= _LEAST_FREE_BYTES


def engine_reaches(link: Link, gpu: int) -> bool:
    """Has the engine read a test pattern. It cannot if it runs on the CPU, or has no sound link to this GPU."""
    pattern = np.random.default_rng().integers(256, size=_PATTERN_BYTES, dtype=np.uint8)
    try:
        with contextlib.closing(IpcBuffer(gpu, _PATTERN_BYTES)) as buffer:
            place = buffer.write(Chunk([Part(0, [], shared_tensor(pattern))]))
            link.call(weights_pb2.Chunk(push_id=link.push_id, device=place, checksum=digest(pattern)))
        return True
    except Error as error:
        if error.reason != _UNREACHABLE:
            raise
        return False


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    """The context that PyTorch uses."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call_driver("cuDeviceGet", ctypes.byref(device), gpu)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call_driver(function: str, *arguments: Any) -> None:
    if result := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(result, ctypes.byref(text))
        message = f"cannot hand over GPU memory: {function}: {(text.value or b'unknown error').decode()}"
        raise Error(message, grpc.StatusCode.FAILED_PRECONDITION, _UNREACHABLE)
