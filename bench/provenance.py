"""Says which code and which GPU a benchmark's figures are from."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def source_commit() -> str | None:
    """A pack has no repository, so it carries a note."""
    if (ROOT / "COMMIT").exists():
        return (ROOT / "COMMIT").read_text().strip()
    found = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return found.stdout.strip() or None


def first_gpu() -> tuple[str, str] | None:
    """The name and UUID of the GPU that an engine of one rank takes, or None on a host without one."""
    if shutil.which("nvidia-smi") is None:
        return None
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={chosen}", "--query-gpu=name,uuid", "--format=csv,noheader"]
    found = subprocess.run(command, capture_output=True, text=True)
    name, _, uuid = found.stdout.strip().rpartition(", ")
    return (name, uuid) if found.returncode == 0 else None
