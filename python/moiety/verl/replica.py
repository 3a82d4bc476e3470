"""One engine, as verl's driver sees it: it starts the server on the GPUs of the replica's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.device import get_resource_name
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from moiety.errors import Error
from moiety.verl import NAME, settings
from moiety.verl.server import Server, server_name


class Replica(RolloutReplica):  # type: ignore[misc]
    async def init_standalone(self) -> None:
        self._check(standalone=True)  # Before verl waits for GPUs.
        await super().init_standalone()

    async def launch_servers(self) -> None:
        self._check(standalone=self.rollout_mode == RolloutMode.STANDALONE)
        places = await asyncio.gather(*(worker.__ray_call__.remote(_node_and_gpu) for worker in self.workers))
        nodes, gpus = zip(*places, strict=True)
        if len(set(nodes)) > 1:
            raise Error(f"rollout.name={NAME} needs each replica on one node, but replica {self.replica_rank} is not")
        options = dict(
            name=None if self.is_teacher_model else server_name(self.replica_rank),
            scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=False),
            # Waiting requests count against this limit, and must never keep `resume_generation` out.
            max_concurrency=1_000_000,
        )
        server = ray.remote(Server).options(**options).remote(self.config, self.rollout_mode, self.replica_rank)
        self._server_address = await server.launch.remote(self.model_config, gpus, not self.is_teacher_model)
        self._server_handle = server
        self.servers = [server]

    def _check(self, *, standalone: bool) -> None:
        if self.is_reward_model:
            raise Error(f"reward_model.rollout.name={NAME} cannot be honoured: name vllm or sglang for a reward model")
        settings.check(self.config, self.model_config, standalone=standalone)
        if self.nnodes > 1:
            raise Error(
                f"rollout.name={NAME} needs each replica on one node, but tensor_model_parallel_size times "
                f"data_parallel_size is {self.world_size}, and n_gpus_per_node is {self.gpus_per_node}"
            )


def _node_and_gpu(_worker: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()[get_resource_name()][0]
