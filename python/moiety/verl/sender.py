"""What verl calls a server adapter: the object in each of a replica's workers that pushes weights to its engine."""

import asyncio
import dataclasses
import functools
import logging
import os
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any

import ray
import torch.distributed
from verl.workers.rollout.base import BaseRollout

from moiety.async_client import AsyncClient
from moiety.errors import Error
from moiety.push.tensors import Box, describe
from moiety.verl import settings
from moiety.verl.server import server_name

Weights = Iterable[tuple[str, Any]]

_log = logging.getLogger(__name__)
_log.setLevel(os.environ.get("VERL_LOGGING_LEVEL", "WARN"))  # As verl's own modules do.


class WeightSender(BaseRollout):  # type: ignore[misc]
    """verl hands every worker each whole tensor. The workers of a replica push together, each a share of the rows.

    A colocated worker is a trainer rank. A standalone one has no `device_mesh`, and is told its `replica_rank`.
    """

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        super().__init__(config, model_config, device_mesh)
        self._size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        position, self._rank = divmod(int(os.environ["RANK"]), self._size)
        self.replica_rank = position if replica_rank is None else replica_rank
        self.is_leader_rank = self._rank == 0
        self._engine: AsyncClient | None = None
        self._version = 0

    @functools.cached_property
    def _server(self) -> Any:
        """Looked up on first use, since verl starts the server after the workers."""
        return ray.get_actor(server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Weights | AsyncIterable[tuple[str, Any]],
        wire_format: str = "named_tensors",
        *,
        peft_config: Any = None,
        base_sync_done: bool = True,
        global_steps: int | None = None,
    ) -> None:
        """Collective. Without `global_steps`, verl is sending the same weights again, and they keep their version."""
        if wire_format != "named_tensors":
            raise Error(f"rollout.checkpoint_engine.backend sends {wire_format}, but the engine takes named_tensors")
        if peft_config is None and settings.live_lora_rank(self.model_config):
            raise Error(
                "a LoRA rank is set, but the trainer sends no adapter: FSDP reads model.lora_rank, Megatron reads "
                "model.lora.rank, and VeOmni neither"
            )
        if isinstance(weights, AsyncIterable):
            weights = _blocking(weights, asyncio.get_running_loop())
        if self._engine is None:
            address, key = await self._server.admin_access.remote()
            self._engine = AsyncClient(address, admin_key=key)
        if global_steps is not None:
            self._version = global_steps
        options: dict[str, Any] = dict(version=self._version, progress=False)
        if self._size > 1:
            mesh = self.device_mesh
            options["group"] = torch.distributed.group.WORLD if mesh is None else mesh.get_group("infer_tp")
            weights = ((name, self._share(name, tensor)) for name, tensor in weights)
        if peft_config is not None and base_sync_done:
            await self._engine.push_adapter(settings.ADAPTER, weights, peft_config, **options)
        else:
            await self._engine.push_weights(weights, **options)
        if self.is_leader_rank:
            await self._server.note_push.remote(self._version)
            _log.info("Replica %d: %s", self.replica_rank, self._engine.last_push)

    def _share(self, name: str, tensor: Any) -> Any:
        """This worker's rows.

        Dealing out whole tensors would deadlock: verl's iterator runs collectives, and so does the push between two
        batches, so all workers must end a batch at the same tensor.
        """
        if tensor.ndim == 0:
            return tensor
        first, end = (len(tensor) * rank // self._size for rank in (self._rank, self._rank + 1))
        rows = describe(name, tensor[first:end])
        box = Box((first, *rows.box.starts[1:]), rows.box.sizes)
        return dataclasses.replace(rows, shape=tuple(tensor.shape), box=box)


def _blocking(weights: AsyncIterable[tuple[str, Any]], loop: asyncio.AbstractEventLoop) -> Iterator[tuple[str, Any]]:
    """Lets the push's thread read an asynchronous iterator, which runs on `loop`."""
    pairs = aiter(weights)

    async def take() -> tuple[str, Any] | None:
        return await anext(pairs, None)

    while pair := asyncio.run_coroutine_threadsafe(take(), loop).result():
        yield pair
