"""mpirun across two hosts that are set up as real ones often are."""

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
from rig.adapters import random_adapter
from rig.check import Checked
from rig.cluster import ADDRESSES, TIMEOUT, Cluster, obstacle
from rig.engine import TWO_HOSTS, random_requests
from rig.models import tiny_model
from rig.oracle import assert_matches

BRIDGE = "198.51.100.1/24"  # From a range for documentation, and the same on both hosts, as Docker's is.
SECOND = {"n1": "203.0.113.1", "n2": "203.0.113.2"}  # On a second link, to which the hosts' names do not lead.
# Prints where the engine takes pushes, and pushes there.
TRAINER = """
import json, sys
import moiety
from moiety.v1 import weights_pb2, weights_pb2_grpc

with moiety.Client.from_ready_file(sys.argv[1], timeout=100) as client:
    client.push_adapter("policy", sys.argv[2], transport="grpc")
    request = weights_pb2.BeginPushRequest(base={}, more_tensors=True)
    push = client.connection.call(weights_pb2_grpc.WeightsStub(client.connection.channel).BeginPush, request)
    print(json.dumps([client.address, *(host.address for host in push.hosts[1:])]))
"""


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
        cluster.add_link("eth1", SECOND)
        # In place of ssh, which passes on no environment either.
        enter = shlex.join(cluster.enter("n2"))
        kept = f'PATH="$PATH" HOME={cluster.folder} TMPDIR={cluster.folder / "n2"}'
        (cluster.folder / "agent").write_text(f'#!/bin/sh\nshift\nexec {enter} env -i {kept} sh -c "$*"\n')
        (cluster.folder / "agent").chmod(0o755)
        (cluster.folder / "requests").write_text(json.dumps(dict(id="a", prompt_token_ids=[5, 9], max_tokens=2)))
        yield cluster


def start_mpirun(hosts, *arguments, per_host=1, **variables):
    launcher = ["mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", hosts.folder / "agent", "--bind-to", "none"]
    names = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "sh"]
    places = ",".join(f"{address}:{per_host}" for address in ADDRESSES.values())
    command = [*hosts.enter("n1", outside=True), *names, *launcher, "-H", places, *arguments]
    environment = hosts.environment | dict(HOME=str(hosts.folder)) | variables
    streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return subprocess.Popen(list(map(str, command)), env=environment, text=True, **streams)


def mpirun(hosts, *arguments, **variables):
    with start_mpirun(hosts, *arguments, **variables) as job:
        try:
            output, _ = job.communicate(timeout=TIMEOUT)
        finally:
            job.terminate()
    return subprocess.CompletedProcess(job.args, job.returncode, output)


def check(hosts, *flags, **variables):
    done = mpirun(hosts, os.environ["MOIETY_BIN"], "check", "--device", "cpu", *flags, **variables)
    return Checked(done.returncode, done.stdout)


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


@pytest.mark.parametrize("per_host", TWO_HOSTS)
def test_experts_on_two_hosts_match_transformers(hosts, per_host, tmp_path):
    family, flags = TWO_HOSTS[per_host]
    model = tiny_model(family)
    adapters = {"all": random_adapter(model)}
    requests = random_requests(12, adapters=[None, "all"], max_tokens=4)
    source, results, report = (tmp_path / name for name in ("in", "out", "report"))
    source.write_text("".join(json.dumps(request) + "\n" for request in requests))
    engine = [os.environ["MOIETY_BIN"], "generate", "--device", "cpu", "--dtype", "float32", "--model", model]
    engine += ["--input", source, "--output", results, "--report", report, "--num-gpu-blocks-override", 64]

    done = mpirun(hosts, *engine, *flags, "--lora-modules", f"all={adapters['all']}", per_host=per_host)

    assert done.returncode == 0, done.stdout
    assert_matches(model, requests, list(map(json.loads, results.read_text().splitlines())), adapters=adapters)
    ranks = json.loads(report.read_text())["ranks"]
    assert len(ranks) == 2 * per_host
    assert all(0 < rank["sent_bytes_between_hosts"] < rank["sent_bytes"] for rank in ranks)


@pytest.mark.parametrize(
    "flags", [["--host", "0.0.0.0", "--interface", "eth1"], ["--interface", "203.0.113.0/24"], ["--host", SECOND["n1"]]]
)
def test_pushes_keep_to_the_network_that_the_flags_name(hosts, tmp_path, flags):
    engine = [os.environ["MOIETY_BIN"], "serve", "--model", MODEL, "--device", "cpu", "--num-gpu-blocks-override", 64]
    with start_mpirun(hosts, *engine, "--insecure", "--port", 0, "--ready-file", tmp_path / "ready", *flags) as job:
        try:
            trainer = [sys.executable, "-c", TRAINER, tmp_path / "ready", FRENCH_ADAPTER]
            addresses = json.loads(hosts.run("n2", *trainer, PYTHONPATH=Path(moiety.__file__).parents[1]))
            assert [address.partition(":")[0] for address in addresses] == list(SECOND.values())
            for host, address in zip(SECOND, addresses, strict=True):
                listening = hosts.run(host, "ss", "-Hltn", f"sport = :{address.partition(':')[2]}")
                assert [line.split()[3] for line in listening.splitlines()] == [address]
        finally:
            job.terminate()


def test_check_passes_and_names_each_path(hosts):
    checked = check(hosts)
    checked.assert_passed()
    assert "n1: rank 0 on" in checked.output and "n2: rank 1 on" in checked.output
    assert [checked.row(f"Pushes to {host}").path for host in ADDRESSES] == [f"TCP to {h} over eth0" for h in ADDRESSES]
    assert checked.row("Links between hosts").path == "MPI"


def test_check_names_a_variable_that_mpirun_did_not_forward(hosts):
    checked = check(hosts, NCCL_IB_DISABLE="1")
    checked.assert_intact()
    assert checked.status != 0 and any("-x NCCL_IB_DISABLE" in warning for warning in checked.warnings)


def test_check_names_a_push_network_that_does_not_carry(hosts):
    hosts.run("n1", "tc", "qdisc", "add", "dev", "eth1", "root", "pfifo", "limit", 0)  # Drops every packet.
    try:
        elsewhere = {f"OMPI_MCA_{part}_tcp_if_include": "eth0" for part in ("btl", "oob")}
        checked = check(hosts, "--interface", "eth1", "--rank-timeout", 3, **elsewhere)
    finally:
        hosts.run("n1", "tc", "qdisc", "delete", "dev", "eth1", "root")
    assert checked.status != 0 and checked.row("Links between hosts").ok
    assert any(f"n1 cannot push to {SECOND['n2']}" in fault for fault in checked.faults), checked.output


def test_check_says_when_pushes_would_leave_infiniband_unused(hosts):
    hosts.add_link("ib0", {"n1": "2001:db8::1", "n2": "2001:db8::2"})
    try:
        by_name, chosen = check(hosts), check(hosts, "--interface", "ib0")
    finally:
        hosts.run("n1", "ip", "link", "delete", "ib0")
    assert by_name.status != 0 and "pass --interface ib0" in by_name.warnings[0]
    chosen.assert_passed()
    assert chosen.row("Pushes to n2").path == "TCP to 2001:db8::2 over ib0"
