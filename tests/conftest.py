"""The `device`, `certificate` and `two_hosts` fixtures, the `gpu` marker, and figures that tests want shown."""

import ctypes
import functools
import os
import signal
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("rig")
os.environ.setdefault("MOIETY_BIN", str(Path(__file__).parents[1] / "build" / "bin" / "moiety"))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Ranks and pytest's workers already fill the cores.
os.environ.setdefault("OMPI_MCA_odls_base_sigkill_timeout", "0")  # Else mpirun waits two seconds after each failure.
# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def show(request):
    """`show(text)` prints a figure at the end of the run, also from a test that passes."""
    return lambda text: request.node.user_properties.append(("shown", text))


@pytest.fixture
def certificate(tmp_path):
    """The files of a self-signed certificate for 127.0.0.1, and of its key."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert], check=True)
    return cert, key


@pytest.fixture
def two_hosts(tmp_path, monkeypatch):
    """Two loopback addresses as hosts, whose ranks start in namespaces with those host names."""
    if subprocess.run("unshare --uts true", shell=True, capture_output=True).returncode != 0:
        pytest.skip("needs the right to make a UTS namespace")
    shell = tmp_path / "local_shell"
    lines = ["#!/bin/sh", "host=$1", "shift", f'export TMPDIR="{tmp_path}/$host"', 'mkdir -p "$TMPDIR"']
    shell.write_text("\n".join([*lines, 'exec unshare --uts sh -ec "hostname $host; $*"\n']))
    shell.chmod(0o755)
    (tmp_path / "hosts").write_text("127.0.0.2 slots=2\n127.0.0.3 slots=2\n")
    settings = dict(plm_rsh_agent=shell, orte_default_hostfile=tmp_path / "hosts", pml="ob1", btl="self,tcp")
    settings |= dict(btl_tcp_if_include="lo", oob_tcp_if_include="lo", rtc="^hwloc")
    for name, value in settings.items():
        monkeypatch.setenv(f"OMPI_MCA_{name}", str(value))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu() and not os.environ.get("MOIETY_REQUIRE_GPU"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for key, text in getattr(report, "user_properties", []):
            if key == "shown":
                terminalreporter.write_line(f"{report.head_line}: {text}")
