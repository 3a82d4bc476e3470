"""Starts an engine on this host, and ends it with the program that started it."""

import collections
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import grpc
import psutil

from moiety.client import Client
from moiety.errors import Error
from moiety.hub import model_folder
from moiety.programs import find_engine, find_mpirun
from moiety.text import TokenizerSource

_STOP_SECONDS = 30.0
_ORDERLY_SECONDS = 10.0
_MPIRUN_NOTICE = re.compile(r"^-{70,}\n.*?^-{70,}\n", re.DOTALL | re.MULTILINE)


def engine_command(arguments: Sequence[str], *, ranks: int = 1) -> list[str]:
    """`moiety ARGUMENTS...`, under mpirun if there are several ranks."""
    if ranks < 1:
        raise Error(f"ranks must be at least 1, not {ranks}")
    engine = find_engine()
    launcher = [find_mpirun(engine), "--oversubscribe", "--bind-to", "none", "-n", str(ranks)] if ranks > 1 else []
    return [*launcher, engine, *arguments]


def engine_environment() -> dict[str, str]:
    """The environment for a new engine: this process's, without the variables that tie it to a Slurm or MPI job.

    It also lets mpirun run as root, as it must in many containers.
    """
    in_job = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ
    dropped = ("SLURM_", "OMPI_", "PMIX_", "PMI_") if in_job else ("SLURM_",)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", **kept}


class _Job:
    """The engine's processes and what they print."""

    def __init__(self, command: list[str], under_mpirun: bool, quiet: bool) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=1000)
        self._owner = os.getpid()
        self._under_mpirun = under_mpirun
        self.process = subprocess.Popen(
            command,
            env=engine_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the caller to handle.
        )
        # The guard stops the engine when its input closes, which happens when this process ends, even by SIGKILL.
        self._guard = subprocess.Popen(
            ["sh", "-c", 'read -r _; kill "$0"', str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._follow, args=(quiet,), daemon=True)
        self._reader.start()

    def _follow(self, quiet: bool) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for line in output:
                self.lines.append(line)
                if not quiet:
                    with contextlib.suppress(OSError, ValueError):  # The engine blocks unless this keeps reading.
                        sys.stderr.write(line)
        self._guard.kill()  # The engine is gone, and its process id may be given to another.

    def wait_for(self, ready_file: Path, timeout: float | None) -> str:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not ready_file.exists():
            if self.process.poll() is not None:
                self._reader.join(_STOP_SECONDS)
                message = f"the engine ended with status {self.process.returncode}:\n{self._log_tail()}"
                raise Error(message, grpc.StatusCode.UNAVAILABLE)
            if time.monotonic() > deadline:
                raise Error(f"the engine was not ready after {timeout:g} s", grpc.StatusCode.DEADLINE_EXCEEDED)
            time.sleep(0.02)
        return ready_file.read_text().strip()

    def _log_tail(self) -> str:
        """The end of the log. mpirun's notices explain a crash, but only hide a refusal (status 1 or 2)."""
        output = "".join(self.lines)
        if self.process.returncode in (1, 2):
            output = _MPIRUN_NOTICE.sub("", output).strip() or output
        return "\n".join(output.strip().splitlines()[-30:])

    def _signal_ranks(self) -> None:
        """Sends SIGTERM to the ranks themselves.

        If mpirun gets the signal, it kills them within a second. Under NVIDIA MPS, killing a process in the middle of a
        kernel can fault the GPU's other processes too.
        """
        ranks = []
        if self._under_mpirun and self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                ranks = psutil.Process(self.process.pid).children()
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.terminate()
        if not ranks:
            self.process.terminate()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A forked child, such as a data loader, must leave the engine running.
            return
        ends = {self._signal_ranks: _ORDERLY_SECONDS, self.process.terminate: _STOP_SECONDS, self.process.kill: None}
        for end, patience in ends.items():
            end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
                break
        self._reader.join(_STOP_SECONDS)
        self._guard.kill()
        self._guard.communicate()


class LaunchedClient(Client):
    """A client that owns its engine: `close`, or leaving the `with` block, ends both."""

    _job: _Job
    _cleanup: contextlib.ExitStack

    @property
    def process(self) -> "subprocess.Popen[str]":
        """The mpirun process, or the engine's own if it has one rank."""
        return self._job.process

    @property
    def output(self) -> str:
        """The last thousand lines that the engine printed."""
        return "".join(self._job.lines.copy())

    def close(self) -> None:
        super().close()
        self._cleanup.close()


def launch(
    model: str | os.PathLike[str],
    *,
    ranks: int = 1,
    args: Sequence[str | os.PathLike[str]] = (),
    api_key: str | None = None,
    admin_key: str | None = None,
    credentials: grpc.ChannelCredentials | None = None,
    tokenizer: TokenizerSource | None = None,
    timeout: float | None = None,
    quiet: bool = False,
) -> LaunchedClient:
    """Runs `moiety serve` with the flags `args` on a folder or hub id, and returns once it accepts requests.

    It listens on a free port unless `args` name one. Its log goes to standard error, unless `quiet`.
    """
    if isinstance(args, str):
        raise Error("args must be a list of words, not one string")
    flags = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in args]
    given = {word.partition("=")[0] for word in flags}
    if clash := given & {"--model", "--ready-file"}:
        raise Error(f"launch sets {clash.pop()} itself; leave it out of args")
    command = engine_command(["serve"], ranks=ranks)  # Fails before any download.
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moiety-")))  # Private to this user.
        command += ["--model", str(model_folder(model).absolute()), "--ready-file", str(folder / "ready")]
        command += [] if "--port" in given else ["--port", "0"]
        for flag, key in (("api-key-file", api_key), ("admin-key-file", admin_key)):
            if key is not None and f"--{flag}" not in given:
                (folder / flag).write_text(key, "utf-8")
                command += [f"--{flag}", str(folder / flag)]
        job = _Job(command + flags, ranks > 1, quiet)
        cleanup.callback(weakref.finalize(job, job.stop))  # Also runs at exit.
        address = job.wait_for(folder / "ready", timeout)
        client = LaunchedClient(
            address, api_key=api_key, admin_key=admin_key, credentials=credentials, tokenizer=tokenizer
        )
        client.status()
        client._job, client._cleanup = job, cleanup.pop_all()
        return client
