"""These tests run on the CPU, in verl's own environment: `make test-verl`."""

import os

import local_ray
import pytest

os.environ |= {"VERL_PLATFORM": "cpu", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
local_ray.confine()


@pytest.fixture(scope="session")
def cluster():
    """verl counts CPUs and GPUs only to place its workers."""
    import ray

    few_workers = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
    ray.init(
        num_cpus=64, num_gpus=8, include_dashboard=False, object_store_memory=200 << 20, _system_config=few_workers
    )
    yield
    ray.shutdown()
