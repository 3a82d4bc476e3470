"""Ranks that do not match each other, or their launcher."""

import shutil
import subprocess

import pytest
import safetensors.torch

from moiety.launcher import engine_command, engine_environment
from rig.engine import TIMEOUT
from rig.models import tiny_model


def run(command, **variables):
    environment = engine_environment() | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def test_ranks_that_see_different_checkpoints_end_with_one_message(tmp_path):
    for rank in "01":
        shutil.copytree(tiny_model("llama"), tmp_path / rank / "model")
    shard = sorted((tmp_path / "1" / "model").glob("*.safetensors"))[0]
    tensors = {name: 2 * tensor for name, tensor in safetensors.torch.load_file(shard).items()}
    safetensors.torch.save_file(tensors, shard)
    arguments = ["serve", "--model", "model", "--device", "cpu", "--port", "0"]
    *launcher, program = engine_command([], ranks=2)
    enter = ["sh", "-c", 'cd "$FOLDERS/$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh"]

    result = run([*launcher, *enter, program, *arguments], FOLDERS=str(tmp_path))

    assert result.returncode != 0
    assert result.stderr.count("rank 1 sees a different checkpoint") == 1


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_a_task_that_mpi_cannot_connect_does_not_run_alone(variable):
    command = engine_command(["serve", "--model", str(tiny_model("llama")), "--port", "0"], ranks=1)
    result = run(command, **{variable: "4"})
    assert result.returncode != 0
    assert "srun --mpi=pmix" in result.stderr
