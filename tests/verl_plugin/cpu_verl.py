"""What verl lacks for running without a GPU: a platform, and a way to send weights to standalone replicas.

verl loads this module in every process, through VERL_USE_EXTERNAL_MODULES. Ray is told of GPUs that do not exist.
"""

import asyncio
import contextlib
import gc
import os
import sys
import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

# Importing verl is most of what a test's processes do. transformers would import scikit-learn too, if it is installed.
sys.modules.setdefault("sklearn", None)
gc.set_threshold(100_000)


def _nothing(*_, **__):
    return 0


_DEVICE_MODULE = types.SimpleNamespace(
    is_available=lambda: True,
    current_device=lambda: "cpu",
    get_device_name=lambda *_: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    mem_get_info=lambda *_: (1, 1),
    **dict.fromkeys(["empty_cache", "synchronize", "set_device", "manual_seed", "reset_peak_memory_stats"], _nothing),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], _nothing),
)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _DEVICE_MODULE
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


# This looks the platform up as it is imported.
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry  # noqa: E402

_init_process_group = torch.distributed.init_process_group
# verl would ask for "cpu:gloo,cpu:gloo", which PyTorch refuses.
torch.distributed.init_process_group = lambda backend=None, **options: _init_process_group("gloo", **options)


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    """Stands in for NCCL's broadcast. Like that, it yields every tensor to every worker, in one reused buffer."""

    def __init__(self, bucket_size, folder, is_master=False):
        self._folder, self._is_master = folder, is_master

    prepare = init_process_group = finalize = _nothing

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        return {}, {}

    async def send_weights(self, weights, global_steps=None):
        tensors = dict(weights)
        if self._is_master:
            torch.save(tensors, f"{self._folder}/partial")
            os.rename(f"{self._folder}/partial", f"{self._folder}/{global_steps}")

    async def receive_weights(self, global_steps=None):
        while not os.path.exists(path := f"{self._folder}/{global_steps}"):
            await asyncio.sleep(0.02)
        tensors = torch.load(path)
        buffer = torch.empty(max(tensor.nbytes for tensor in tensors.values()), dtype=torch.uint8)
        for name, tensor in tensors.items():
            yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
