"""mpirun across two hosts that are set up as real ones often are."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from moiety.bundled import MODEL
from rig.cluster import ADDRESSES, TIMEOUT, Cluster, obstacle

BRIDGE = "198.51.100.1/24"  # From a range for documentation, and the same on both hosts, as Docker's is.


@pytest.fixture(scope="module")
def hosts():
    if reason := obstacle(slurm=False):
        pytest.skip(reason)
    with Cluster(slurm=False) as cluster:
        for host in ADDRESSES:
            cluster.run(host, "ip", "link", "add", "docker0", "type", "veth", "peer", "name", "container")
            cluster.run(host, "ip", "address", "add", BRIDGE, "dev", "docker0")
            for link in ("docker0", "container"):
                cluster.run(host, "ip", "link", "set", link, "up")
        # In place of ssh, which passes on no environment either.
        enter = shlex.join(cluster.enter("n2"))
        kept = f'PATH="$PATH" HOME={cluster.folder} TMPDIR={cluster.folder / "n2"}'
        (cluster.folder / "agent").write_text(f'#!/bin/sh\nshift\nexec {enter} env -i {kept} sh -c "$*"\n')
        (cluster.folder / "agent").chmod(0o755)
        (cluster.folder / "requests").write_text(json.dumps(dict(id="a", prompt_token_ids=[5, 9], max_tokens=2)))
        yield cluster


def mpirun(hosts, *arguments, **variables):
    launcher = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", hosts.folder / "agent", "--bind-to", "none"]
    command = [*hosts.enter("n1", outside=True), *launcher, "-H", ",".join(ADDRESSES.values()), *arguments]
    environment = hosts.environment | dict(HOME=str(hosts.folder)) | variables
    streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return subprocess.run(list(map(str, command)), env=environment, text=True, timeout=TIMEOUT, **streams)


def generate(hosts, output, *flags, **variables):
    files = ["--model", MODEL, "--input", hosts.folder / "requests", "--output", output]
    engine = [os.environ["MOIETY_BIN"], "generate", "--device", "cpu", "--num-gpu-blocks-override", 64]
    return mpirun(hosts, *engine, *files, *flags, **variables)


def test_ranks_connect_although_the_hosts_have_a_bridge_at_one_address(hosts, tmp_path):
    done = generate(hosts, tmp_path / "out")
    assert done.returncode == 0, done.stdout
    assert len(json.loads((tmp_path / "out").read_text())["token_ids"]) == 2


def test_a_sites_own_choice_of_interface_is_left_alone(hosts, tmp_path):
    settings = hosts.folder / ".openmpi" / "mca-params.conf"
    settings.parent.mkdir()
    settings.write_text("btl_tcp_if_include = eth0\n")
    done = generate(hosts, tmp_path / "out")
    settings.unlink()
    assert done.returncode == 0 and "btl_tcp_if" not in done.stdout, done.stdout


def test_ranks_that_cannot_connect_end_and_name_the_setting(hosts, tmp_path):
    done = generate(hosts, tmp_path / "out", "--rank-timeout", 3, OMPI_MCA_btl_tcp_if_include="docker0")
    assert done.returncode != 0 and "OMPI_MCA_btl_tcp_if_include=" in done.stdout, done.stdout


def test_the_documented_command_forwards_the_environment(hosts):
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    flags = re.search(r"^mpirun -H \S+ --bind-to none((?: -x \w+)+)", page, re.MULTILINE).group(1).split()
    variables = dict(CUDA_VISIBLE_DEVICES="6,7", LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", "/opt/cuda/lib64"))
    show = ["sh", "-c", 'echo "$(hostname) GPUs $CUDA_VISIBLE_DEVICES libraries ${LD_LIBRARY_PATH:+set}."']
    assert "n2 GPUs  libraries" in mpirun(hosts, *show, **variables).stdout
    assert "n2 GPUs 6,7 libraries set." in mpirun(hosts, *flags, *show, **variables).stdout
