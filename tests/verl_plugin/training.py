"""verl's own FSDP workers and managers, set up as by its trainer, beside a reference model with the same weights."""

import contextlib
import time
from pathlib import Path

import hydra
import psutil
import ray
import torch
import verl
from torch.distributed.tensor import DTensor, distribute_tensor
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

from moiety import bundled
from moiety.push import plan

TRAINER_RANKS = 2
PROMPT_LENGTH, RESPONSE_LENGTH = 40, 12
ROLLOUT = "actor_rollout_ref.rollout"
MODEL = "actor_rollout_ref.model"
ON_THE_CPU = "{device:cpu,num_gpu_blocks_override:512,threads:1}"


def configuration(model, *settings):
    """verl's defaults, with what the CPU needs and then `settings`."""
    needed = [
        f"{ROLLOUT}.name=moiety",
        f"{ROLLOUT}.dtype=float32",
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1",
        f"+{ROLLOUT}.engine_kwargs.moiety={ON_THE_CPU}",
        f'{MODEL}.path="{model}"',
        f'{MODEL}.tokenizer_path="{bundled.MODEL}"',
        f"{MODEL}.use_remove_padding=False",
        f"+{MODEL}.override_config.attn_implementation=sdpa",
        "actor_rollout_ref.actor.strategy=fsdp2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
        "actor_rollout_ref.actor.fsdp_config.use_torch_compile=False",
        f"data.max_prompt_length={PROMPT_LENGTH}",
        f"data.max_response_length={RESPONSE_LENGTH}",
        f"trainer.n_gpus_per_node={TRAINER_RANKS}",
    ]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return hydra.compose("ppo_trainer", [*needed, *settings])


class Trainer:
    """`model` is the reference: a transformers or PEFT model in this process, which verl never sees."""

    def __init__(self, config, model):
        self.config, self.model, self.step = config, model, 0
        worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config.actor_rollout_ref, "actor_rollout")
        self.workers = RayWorkerGroup(RayResourcePool([TRAINER_RANKS]), worker, device_name="cpu")
        self.workers.init_model()
        self.on_workers(_use_small_batches)

    def on_workers(self, function, *arguments):
        return ray.get([worker.__ray_call__.remote(function, *arguments) for worker in self.workers.workers])

    def train(self, change):
        """Calls `change(model, seed)` in place of an optimiser's step, and gives verl's ranks the result."""
        self.step += 1
        change(self.model, self.step)
        self.on_workers(_load, self.model.state_dict())

    @contextlib.contextmanager
    def rollouts(self, *, standalone=False):
        colocated = None if standalone else self.workers
        servers = LLMServerManager.create(self.config, colocated, start_rank=int(standalone))
        settings = omega_conf_to_dataclass(self.config.actor_rollout_ref.rollout.checkpoint_engine)
        if not standalone:
            settings.backend = "naive"
        yield servers, CheckpointEngineManager(settings, self.workers, servers.get_replicas())
        for server in servers.server_handles:
            _assert_engine_ends_with(server)


def _assert_engine_ends_with(server):
    mpirun = psutil.Process(ray.get(server.__ray_call__.remote(lambda server: server._launched.process.pid)))
    processes, deadline = [mpirun, *mpirun.children()], time.monotonic() + 60
    assert len(processes) == 1 + TRAINER_RANKS
    ray.kill(server)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} has outlived its server"
                time.sleep(0.05)


def _use_small_batches(_worker):
    """A large model's push has many batches, whose collectives alternate with those of verl's iterator."""
    plan.BATCH_BYTES = 100_000


@torch.no_grad()
def _load(worker, state):
    own = worker.actor.engine.module.state_dict()
    assert own.keys() == state.keys()
    for name, tensor in own.items():
        value = state[name]
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(value)
