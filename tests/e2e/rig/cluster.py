"""Two hosts on this machine, each in namespaces of its own and joined only to the other, with or without Slurm."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

# From the range for documentation. Nothing routes them beyond the pair.
ADDRESSES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}
TIMEOUT = 120

_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
_HOST_PROGRAMS = ["unshare", "nsenter", "ip"]
_SLURM_PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch"]
# A host's first process. When its input closes, even as this process is killed, the kernel ends all the others.
_BOOT = """set -e
hostname "$0"; mount --bind "$1/hosts" /etc/hosts; mount -t tmpfs none /dev/shm; ip link set lo up
echo up; read -r _"""
_SLURM_CONF = """ClusterName=test
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n/slurmd.pid
SlurmdSpoolDir={folder}/%n/spool
TmpFS={folder}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=n[1-2] CPUs=2 RealMemory=1000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


def obstacle(slurm=True):
    """Why this machine cannot run the cluster, or None."""
    programs = _HOST_PROGRAMS + (_SLURM_PROGRAMS if slurm else [])
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        return f"needs {', '.join(missing)}: `scripts/install_packages.sh slurm`, which also enables their services"
    if os.geteuid() != 0:
        return "needs root, to make network namespaces"
    probe = [*_UNSHARE, "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth1"]
    done = subprocess.run(probe, env={"PATH": _PATH}, capture_output=True, text=True)
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


class Cluster:
    """Use it in a `with`. `folder` is the file system that both hosts see."""

    def __init__(self, slurm=True):
        self._slurm = slurm

    def __enter__(self):
        with contextlib.ExitStack() as self._cleanup:
            # Not pytest's folder, whose path is too long for a socket.
            self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moiety-")))
            kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
            self.environment = kept | {"PATH": _PATH, "SLURM_CONF": str(self.folder / "slurm.conf")}
            self._daemons = []
            self._cleanup.callback(lambda: [daemon.wait(TIMEOUT) for daemon in self._daemons])
            self._start_hosts()
            if self._slurm:
                self._start_slurm()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def enter(self, host, outside=False):
        """The words that run a command on a host. With `outside` it sees this machine's processes, not the host's."""
        namespaces = f"/proc/{self._hosts[host].pid}/ns"
        kinds = dict(net="net", uts="uts") | ({} if outside else dict(mount="mnt", pid="pid_for_children"))
        flags = [f"--{flag}={namespaces}/{name}" for flag, name in kinds.items()]
        return ["nsenter", *flags, f"--wd={self.folder}", "env", f"TMPDIR={self.folder / host}"]

    def run(self, host, *command, outside=False, **variables):
        """Returns what the command printed, and fails if it does."""
        words = [*self.enter(host, outside), *map(str, command)]
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert done.returncode == 0, f"{command} on {host}:\n{done.stdout}{done.stderr}\n{self.logs()}"
        return done.stdout.strip()

    def add_link(self, name, addresses):
        """Joins the hosts by an interface of that name on each."""
        peer = ["peer", "name", name, "netns", self._hosts["n2"].pid]
        self.run("n1", "ip", "link", "add", name, "type", "veth", *peer, outside=True)
        for host, address in addresses.items():
            words = [f"{address}/64", "nodad"] if ":" in address else [f"{address}/24"]
            self.run(host, "ip", "address", "add", *words, "dev", name)
            self.run(host, "ip", "link", "set", name, "up")

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.1)

    def logs(self):
        return "\n".join(f"== {path.name}\n{path.read_text()[-3000:]}" for path in sorted(self.folder.glob("*.log")))

    def _start_hosts(self):
        lines = [f"{address} {host}\n" for host, address in (ADDRESSES | {"localhost": "127.0.0.1"}).items()]
        (self.folder / "hosts").write_text("".join(lines))
        self._hosts = {}
        for host in ADDRESSES:
            (self.folder / host).mkdir()
            command = [*_UNSHARE, "bash", "-c", _BOOT, host, self.folder]
            first = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._hosts[host] = self._cleanup.enter_context(first)
            assert first.stdout.readline() == b"up\n"
        self.add_link("eth0", ADDRESSES)

    def _start_slurm(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")  # So that the scripts may ask for GPUs.
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = dict(socket="socket", key_file="key", pid_file="pid", seed_file="seed")
        flags = [f"--{flag.replace('_', '-')}={folder}/munge.{suffix}" for flag, suffix in files.items()]
        self._start("n1", "munged", "--foreground", "--force", *flags)
        self.wait_until((folder / "munge.socket").exists)
        self._start("n1", "slurmctld", "-D")
        for host in ADDRESSES:
            self._start(host, "slurmd", "-D")
        self.wait_until(lambda: self.run("n1", "sinfo", "--noheader", "--format=%T %D") == "idle 2")

    def _start(self, host, *command):
        with open(self.folder / f"{command[0]}-{host}.log", "w") as log:
            streams = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._daemons.append(subprocess.Popen([*self.enter(host), *command], env=self.environment, **streams))
