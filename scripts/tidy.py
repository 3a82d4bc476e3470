"""Runs clang-tidy on every tracked .cc file that a build compiles.

Nearly all of its time goes into library headers, so a folder's files with the same flags are checked together as one
translation unit. A batch that does not compile that way, as when two files have a private name in common, is split.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_FILES = 16


@dataclass
class Batch:
    flags: tuple[str, ...]
    files: list[Path]


def find_batches(build: Path) -> list[Batch]:
    listed = subprocess.run(["git", "ls-files", "-z", "*.cc"], cwd=ROOT, check=True, capture_output=True, text=True)
    tracked = {ROOT / name for name in listed.stdout.split("\0")}
    groups = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"]).resolve()) in tracked:
            tracked.remove(file)  # Two programs may compile it.
            words = shlex.split(entry["command"])
            # Highway includes such a file again for each instruction set, which works only once in a translation unit.
            unit = file if "HWY_TARGET_INCLUDE" in file.read_text() else file.parent
            groups[unit, tuple(words[1 : words.index("-o")])].append(file)
    batches = []
    for (_, flags), files in groups.items():
        batches += [Batch(flags, files[at : at + MOST_FILES]) for at in range(0, len(files), MOST_FILES)]
    return sorted(batches, key=lambda batch: -sum(file.stat().st_size for file in batch.files))


def check(batch: Batch) -> str:
    """What clang-tidy finds; empty if the files are clean."""
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as unit:
        unit.writelines(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in batch.files)
        unit.flush()
        source = unit.name if len(batch.files) > 1 else batch.files[0]
        command = [
            "clang-tidy",
            "--quiet",
            "--extra-arg=-ferror-limit=0",
            f"--config-file={ROOT / '.clang-tidy'}",
            str(source),
            "--",
            *batch.flags,
        ]
        run = subprocess.run(command, capture_output=True, text=True)
    if "[clang-diagnostic-error]" in run.stdout and len(batch.files) > 1:
        errors = [line for line in run.stdout.splitlines() if "[clang-diagnostic-error]" in line]
        clashing = [file for file in batch.files if any(line.startswith(f"{file}:") for line in errors)]
        if len(clashing) in (0, len(batch.files)):
            clashing = batch.files[::2]
        rest = [file for file in batch.files if file not in clashing]
        print(f"Splitting a batch, which is slower: {errors[0]}", flush=True)
        return check(Batch(batch.flags, rest)) + check(Batch(batch.flags, clashing))
    return (run.stdout or run.stderr) if run.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    batches = find_batches(arguments.build)
    clean = True
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for findings in pool.map(check, batches):
            print(findings, end="", flush=True)
            clean &= not findings
    print(f"clang-tidy checked {sum(len(batch.files) for batch in batches)} files.")
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
