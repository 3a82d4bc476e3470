"""The scripts of launch/slurm/ on a real two-node Slurm, and mpirun across the same hosts."""

import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import moiety
from moiety.bundled import FRENCH_ADAPTER, MODEL
from rig.check import Checked
from rig.cluster import ADDRESSES, Cluster, obstacle
from rig.engine import generate, random_requests, serve

SCRIPTS = Path(__file__).parents[2] / "launch" / "slurm"
FLAGS = ["--device", "cpu", "--dtype", "float32", "--deterministic", "--num-gpu-blocks-override", 512]
SPREAD = ["--enable-expert-parallel", "--fully-sharded-loras"]
PYTHON = ["env", f"PYTHONPATH={Path(moiety.__file__).parents[1]}", sys.executable]
REQUESTS = random_requests(12, vocabulary=50, lengths=(3, 20))
# Finds the engine as docs/clusters.md shows, and pushes the adapter once for each transport that it is given.
TRAINER = """
import json, math, os, socket, sys
from pathlib import Path
import moiety

run = Path(os.environ["MOIETY_RUN_DIR"])
keys = {f"{role}_key": (run / f"{role}.key").read_text() for role in ("api", "admin")}
engine = moiety.Client.from_ready_file(run / "ready", timeout=math.inf, **keys)
seen = dict(host=socket.gethostname(), engine=engine.address, ranks=engine.status().ranks, logprobs=[], refusals=[])
for key in (None, keys["api_key"]):
    try:
        moiety.Client(engine.address, api_key=key).push_adapter("policy", sys.argv[1])
    except moiety.Error as error:
        seen["refusals"].append(error.code.name)
for transport in sys.argv[2:]:
    engine.push_adapter(transport, sys.argv[1], transport=transport)
    [sample] = engine.generate([[5, 9, 2]], adapter=transport, max_tokens=6, temperature=0, ignore_eos=True)
    seen["logprobs"].append(list(sample.logprobs))
(run / "seen.json").write_text(json.dumps(seen))
"""
# Stands in for Ray, as its command and as its module. A started node is a file that holds its token and arguments.
RAY = """
import os, socket, sys, time
from pathlib import Path

__version__ = "2.52.0"
def init(): pass
def nodes(): return [{"Alive": True} for _ in Path(__file__).parent.glob("*.node")]

if __name__ == "__main__":
    words = [os.environ["RAY_AUTH_TOKEN"], *sys.argv[1:]]
    Path(__file__).with_name(socket.gethostname() + ".node").write_text(" ".join(words))
    time.sleep(1000)
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := obstacle():
        pytest.skip(reason)
    with Cluster() as cluster:
        (cluster.folder / "trainer.py").write_text(TRAINER)
        yield cluster


@pytest.fixture(scope="module")
def adapted():
    """The log-probabilities that the trainer must see, from the adapter loaded by one rank."""
    with serve(MODEL, adapters={"french": FRENCH_ADAPTER}) as client:
        options = dict(max_tokens=6, temperature=0, ignore_eos=True)
        base, french = (client.generate([[5, 9, 2]], adapter=name, **options)[0] for name in (None, "french"))
    assert list(base.logprobs) != pytest.approx(list(french.logprobs), abs=1e-2)
    return pytest.approx(list(french.logprobs), abs=1e-4)


@pytest.fixture(scope="module")
def uninterrupted():
    return {result["id"]: result["token_ids"] for result in generate(MODEL, REQUESTS).results}


class Job:
    def __init__(self, cluster, script, *arguments, ranks_per_node=1, flags=FLAGS, **variables):
        self.cluster = cluster
        shape = ["--nodes=2", f"--ntasks-per-node={ranks_per_node}", "--gpus-per-node=1"]
        self.id = cluster.run("n1", "sbatch", "--parsable", *shape, SCRIPTS / script, *flags, *arguments, **variables)

    def facts(self):
        return dict(re.findall(r"(\w+)=(\S*)", self.cluster.run("n1", "scontrol", "show", "job", self.id)))

    def ended(self):
        return self.facts()["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    def wait_until(self, condition):
        self.cluster.wait_until(lambda: condition() or self.ended())
        assert condition(), self.cluster.logs()

    def assert_exits_with(self, status):
        self.cluster.wait_until(self.ended)
        assert self.facts()["ExitCode"] == f"{status}:0", self.cluster.logs()

    def log(self):
        return next(self.cluster.folder.glob(f"moiety-*-{self.id}.log")).read_text()


def as_lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


def assert_complete(output, uninterrupted):
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert sorted((result["id"], result["token_ids"]) for result in results) == sorted(uninterrupted.items())


def test_an_engine_on_two_nodes_takes_a_push_from_the_second(cluster, adapted):
    job = Job(cluster, "serve.sbatch", "--model", MODEL, *SPREAD, ranks_per_node=2)
    run = cluster.folder / f"moiety-{job.id}"
    job.wait_until((run / "ready").exists)
    cluster.run("n2", *PYTHON, "trainer.py", FRENCH_ADAPTER, "auto", "grpc", MOIETY_RUN_DIR=run)
    cluster.run("n1", "scancel", "--signal=TERM", job.id)
    job.assert_exits_with(0)

    seen = json.loads((run / "seen.json").read_text())
    assert seen["engine"].startswith("n1:") and seen["ranks"] == 4
    assert seen["refusals"] == ["UNAUTHENTICATED", "PERMISSION_DENIED"]
    assert seen["logprobs"] == [adapted, adapted]
    assert not (run / "ready").exists()
    for key in (run / "api.key", run / "admin.key"):
        assert key.stat().st_mode & 0o077 == 0 and len(key.read_text()) == 64 and key.read_text() not in job.log()


def test_a_trainer_finds_the_engine_beside_it(cluster, adapted):
    run = cluster.folder / "a run's folder"
    trainer = [*PYTHON, "trainer.py", FRENCH_ADAPTER, "auto"]
    Job(cluster, "train.sbatch", "--model", MODEL, "--", *trainer, MOIETY_RUN_DIR=run).assert_exits_with(0)
    seen = json.loads((run / "seen.json").read_text())
    assert (seen["host"], seen["engine"][:3], seen["logprobs"]) == ("n2", "n1:", [adapted])
    assert not (run / "ready").exists()


def test_a_second_job_in_a_live_run_folder_starts_no_trainer(cluster):
    run = cluster.folder / "taken"
    run.mkdir()
    with open(run / "ready.instance", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # As a running engine does.
        job = Job(cluster, "train.sbatch", "--model", MODEL, "--", "touch", run / "trained", MOIETY_RUN_DIR=run)
        job.assert_exits_with(2)
    assert "its own MOIETY_RUN_DIR" in job.log() and not (run / "trained").exists()


def test_a_trainer_does_not_outlive_its_engine(cluster):
    job = Job(cluster, "train.sbatch", "--model", "nowhere", "--", "sleep", 1000)
    job.assert_exits_with(1)
    assert "nowhere" in job.log() and "before the trainer did" in job.log()


def install_ray(folder, source=RAY):
    folder.mkdir()
    (folder / "ray.py").write_text(source)
    for name, arguments in {"ray": [folder / "ray.py"], "python": []}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [sys.executable, *arguments]))} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.parametrize("version", ["2.9.3", "2.51.2"])
def test_verl_refuses_a_ray_that_would_ignore_the_token(tmp_path, version):
    folder = install_ray(tmp_path / "ray", RAY.replace("2.52.0", version))
    variables = dict(PATH=f"{folder}:{os.defpath}", PYTHONPATH=folder, MOIETY_BIN="true")
    job = subprocess.run(["bash", SCRIPTS / "verl.sbatch", "true"], env=variables, capture_output=True, text=True)
    assert job.returncode == 2 and "Ray 2.52 or later" in job.stderr


def test_verl_runs_once_ray_is_on_every_node_and_ends_the_job(cluster):
    folder = install_ray(cluster.folder / "ray")
    command = ["sh", "-c", "echo $RAY_AUTH_TOKEN $RAY_AUTH_MODE $RAY_ADDRESS ray/*.node > ray/seen; exit 7"]
    variables = dict(PATH=f"{folder}:{cluster.environment['PATH']}", PYTHONPATH=folder)
    job = Job(cluster, "verl.sbatch", *command, flags=[], **variables)
    job.assert_exits_with(7)

    token, *seen = (folder / "seen").read_text().split()
    assert seen == ["token", "n1:6379", "ray/n1.node", "ray/n2.node"] and len(token) == 64 and token not in job.log()
    head, other = ((folder / f"{host}.node").read_text() for host in ADDRESSES)
    assert head.startswith(token) and "--head --port 6379" in head
    assert other.startswith(token) and "--address n1:6379" in other


def test_a_batch_job_near_its_time_limit_requeues_and_resumes(cluster, uninterrupted):
    source, whole, output, report = (cluster.folder / name for name in ("in", "whole", "out", "report"))
    os.mkfifo(source)  # The first run gets five requests and no end of file, so it cannot finish early.
    with open(source, "r+b", buffering=0) as pipe:
        pipe.write(as_lines(REQUESTS[:5]).encode())
        files = ["--model", MODEL, "--input", source, "--output", output, "--report", report]
        job = Job(cluster, "generate.sbatch", *files, *SPREAD)
        job.wait_until(lambda: output.exists() and output.read_text().count("\n") == 5)
        whole.write_text(as_lines(REQUESTS))
        whole.replace(source)
        cluster.run("n1", "scancel", "--batch", "--signal=USR1", job.id)
        job.assert_exits_with(0)
    assert job.facts()["Restarts"] == "1" and "stopped by SIGUSR1" in job.log()
    assert json.loads(report.read_text())["resumed_requests"] == 5
    assert_complete(output, uninterrupted)


def test_check_passes_under_srun(cluster):
    srun = ["srun", "--mpi=pmix", "--nodes=2", "--ntasks-per-node=2", "--cpu-bind=none"]
    checked = Checked(0, cluster.run("n1", *srun, os.environ["MOIETY_BIN"], "check", "--device", "cpu", "-dp", 2))
    checked.assert_passed()
    assert checked.row("Links within a host, median of 2").ok and checked.row("Links between hosts, median of 4").ok


def test_mpirun_spans_the_hosts(cluster, uninterrupted):
    agent, source, output = (cluster.folder / name for name in ("agent", "mpirun-in", "mpirun-out"))
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(cluster.enter("n2"))} sh -c "$*"\n')  # In place of ssh.
    agent.chmod(0o755)
    source.write_text(as_lines(REQUESTS))
    mpirun = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", agent, "--bind-to", "none"]
    files = ["--model", MODEL, "--input", source, "--output", output]
    engine = [os.environ["MOIETY_BIN"], "generate", *FLAGS, *files]
    cluster.run("n1", *mpirun, "-H", ",".join(ADDRESSES.values()), *engine, outside=True)
    assert_complete(output, uninterrupted)
