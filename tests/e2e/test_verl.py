"""verl's own `main_ppo` trains the bundled model on the engine's GPU. `make test-verl` runs this."""

import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl, as `make test-verl` has"),
]

ROOT = Path(__file__).parents[2]
STEPS = 7
SETTINGS = [
    "trainer.logger=[console,file]",
    # Other tests share the machine.
    "+actor_rollout_ref.rollout.engine_kwargs.moiety.num_gpu_blocks_override=1024",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    "ray_kwargs.ray_init.num_cpus=32",
    "+ray_kwargs.ray_init.num_gpus=1",
    "+ray_kwargs.ray_init.object_store_memory=200000000",
    "+ray_kwargs.ray_init._system_config={enable_worker_prestart:false,prestart_worker_first_driver:false}",
]
ENVIRONMENT = {"VERL_LOGGING_LEVEL": "INFO", "RAY_DEDUP_LOGS": "0", "TQ_NUM_THREADS": "1"}
MODES = {
    "full": [],
    "lora": ["--lora"],
    "fsdp1": [  # verl's default strategy, with the offloading of its usual recipes.
        "actor_rollout_ref.actor.strategy=fsdp",
        "actor_rollout_ref.actor.fsdp_config.param_offload=True",
        "actor_rollout_ref.actor.fsdp_config.optimizer_offload=True",
    ],
}


@pytest.mark.parametrize("mode", MODES)
def test_reward_rises_and_rollouts_agree_with_the_actor_at_every_step(mode, tmp_path, show):
    metrics, log = tmp_path / "metrics.jsonl", tmp_path / "log"
    script = [sys.executable, ROOT / "tests/verl_plugin/local_ray.py", ROOT / "examples/verl_grpo.py"]
    with log.open("w") as output:
        run = subprocess.run(
            [*script, "--output", tmp_path, *MODES[mode], *SETTINGS],
            env=os.environ | ENVIRONMENT | {"VERL_FILE_LOGGER_PATH": str(metrics)},
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=900,
        )
    assert run.returncode == 0, log.read_text()[-6000:]

    steps = [json.loads(line)["data"] for line in metrics.read_text().splitlines()]
    rewards = [step["critic/score/mean"] for step in steps]
    correlations = [step["training/rollout_actor_probs_pearson_corr"] for step in steps]
    show(f"rewards {[round(x, 2) for x in rewards]}, correlations {[round(x, 5) for x in correlations]}")
    assert len(steps) == STEPS
    assert all(correlation >= 0.99 for correlation in correlations)
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.15
    if mode != "lora":  # verl moves an adapter to the host itself.
        on_device = [int(count) for count in re.findall(r"device_bytes=(\d+)", log.read_text())]
        assert len(on_device) >= STEPS and all(on_device)
