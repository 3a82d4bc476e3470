"""What `make demo` shows of its build."""

import subprocess

from rig.cache import ROOT

BUILD = 'echo Installing missing packages: g++; for i in $(seq 200); do echo "[$i/200] Building $i.o"; echo noise; done'


def quietly(script):
    return subprocess.run([ROOT / "scripts" / "quietly.sh", "sh", "-c", script], capture_output=True, text=True)


def test_a_build_shows_a_few_lines():
    done = quietly(BUILD)
    steps = [f"Compiling the engine: {percent}%" for percent in range(0, 101, 20)]
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["Installing missing packages: g++", *steps]


def test_a_failed_build_shows_its_whole_log():
    done = quietly(f"{BUILD}; echo no compiler >&2; exit 3")
    assert done.returncode == 3
    assert len(done.stderr.splitlines()) == 402
    assert done.stderr.endswith("no compiler\n")
