"""Lets a client without a GPU take the path of CUDA IPC: host memory stands in for the IPC buffer."""

import dataclasses

import numpy as np
import xxhash

from moiety.push import bundles, cuda_ipc, plan
from moiety.push.chunks import Chunk


class HostBuffer:
    """What a chunk points to is sent as its data."""

    buffers = {}

    def __init__(self, gpu, size):
        self.size, self.bytes, self.handle = size, np.zeros(size, np.uint8), str(id(self)).encode()
        self.buffers[self.handle] = self

    def write(self, chunk, offset):
        chunk.copy_to(self.bytes[offset:])

    def close(self):
        del self.buffers[self.handle]


def pretend_to_have_a_gpu(monkeypatch):
    """All tensors then count as being on it. An engine on the CPU takes them in its stand-in for GPU memory."""
    message, describe = Chunk.message, plan.describe

    def relay(chunk, push_id, device=None, **fields):
        if device is not None:
            data = HostBuffer.buffers[device.cuda_ipc_handle].bytes[device.offset :][: chunk.size].tobytes()
            fields = dict(data=data, checksum=xxhash.xxh3_64_intdigest(data))
        return message(chunk, push_id, **fields)

    monkeypatch.setattr(Chunk, "message", relay)
    for module in (plan, bundles):
        monkeypatch.setattr(module, "describe", lambda *pair: dataclasses.replace(describe(*pair), from_gpu=True))
    monkeypatch.setattr(cuda_ipc, "IpcBuffer", HostBuffer)
    monkeypatch.setattr(cuda_ipc, "gpu_of", lambda data: 0)
    monkeypatch.setattr(cuda_ipc, "free_bytes", lambda gpu: 1 << 27)
    monkeypatch.setattr(cuda_ipc, "require_cuda", lambda: None)
