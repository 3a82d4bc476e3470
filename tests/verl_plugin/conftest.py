"""These tests run on the CPU, in verl's own environment: `make test-verl`."""

import asyncio
import os
import types

import local_ray
import pytest

os.environ |= {"VERL_PLATFORM": "cpu", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
local_ray.confine()


class LocalBalancer:
    """verl's load balancer, called like an actor but kept in this process. As an actor, it would import verl again."""

    def __init__(self, servers, **_):
        from verl.workers.rollout.router import GlobalRequestLoadBalancer

        self._balancer = GlobalRequestLoadBalancer(servers)

    def __getattr__(self, name):
        def remote(**arguments):
            answer = asyncio.get_running_loop().create_future()
            answer.set_result(getattr(self._balancer, name)(**arguments))
            return answer

        return types.SimpleNamespace(remote=remote)


@pytest.fixture(scope="session")
def cluster():
    """verl counts CPUs and GPUs only to place its workers."""
    import ray

    few_workers = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
    ray.init(
        num_cpus=64, num_gpus=8, include_dashboard=False, object_store_memory=200 << 20, _system_config=few_workers
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("verl.workers.rollout.router.get_router_handle", LocalBalancer)
        yield
    ray.shutdown()
