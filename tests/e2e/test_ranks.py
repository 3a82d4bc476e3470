"""Ranks that do not match each other, their launcher or their driver."""

import os
import re
import shutil
import subprocess

import psutil
import pytest
import safetensors.torch

from moiety import bundled
from moiety.launcher import engine_command, engine_environment
from rig.engine import TIMEOUT, serve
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


def test_ranks_of_different_builds_end_with_one_message(tmp_path):
    *launcher, program = engine_command([], ranks=2)
    other = shutil.copy(program, tmp_path)
    with open(other, "ab") as file:
        file.write(b"later")
    result = run([*launcher, program, "serve", "--model", "x", ":", "-n", "1", other, "serve", "--model", "x"])
    assert result.returncode != 0 and result.stderr.count("rank 2 runs another build") == 1


@pytest.mark.gpu
def test_ranks_take_the_gpu_that_they_see_and_the_cores_that_they_log():
    with serve(tiny_model("llama"), 2, device="cuda") as client:
        assignments = re.findall(r"rank (\d) has GPU \d \(([\da-f:.]+)\) and cores (\S+)", client.output)
        listed = run(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"]).stdout.lower()
        assert len(assignments) == 2 and all(bus in listed for _, bus, _ in assignments), (client.output, listed)
        for process in psutil.Process(client.process.pid).children():
            _, _, cores = assignments[int(process.environ()["PMIX_RANK"])]
            spans = [[int(core) for core in span.split("-")] for span in cores.split(",")]
            assert process.cpu_affinity() == [core for span in spans for core in range(span[0], span[-1] + 1)]


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_a_task_that_mpi_cannot_connect_does_not_run_alone(variable):
    command = engine_command(["serve", "--model", str(tiny_model("llama")), "--port", "0"], ranks=1)
    result = run(command, **{variable: "4"})
    assert result.returncode != 0
    assert "srun --mpi=pmix" in result.stderr


@pytest.mark.parametrize(("driver_says", "has_gpu"), [(0, True), (803, True), (100, False)])
def test_the_cpu_is_no_silent_substitute_for_a_gpu_that_cannot_be_used(tmp_path, driver_says, has_gpu):
    """The driver is too old for any build. It finds a GPU, fails to start one, or finds none."""
    source = f"int cuInit() {{ return {driver_says}; }}"
    subprocess.run(["cc", "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-"], input=source, text=True, check=True)
    libraries = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    (tmp_path / "in").write_text('{"id": "a", "prompt_token_ids": [1], "max_tokens": 1}\n')
    files = ["--model", str(bundled.MODEL), "--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]

    result = run(engine_command(["generate", *files]), LD_LIBRARY_PATH=libraries)

    assert (result.returncode != 0) == ("--device cpu" in result.stderr) == has_gpu, result.stderr
    if has_gpu:
        assert run(engine_command(["generate", *files, "--device", "cpu"]), LD_LIBRARY_PATH=libraries).returncode == 0
