"""Finds the engine's program, and the `mpirun` that belongs to it."""

import importlib.metadata
import os
import shutil
import sysconfig
from pathlib import Path

import grpc

from moiety.errors import Error


def find_engine() -> str:
    """$MOIETY_BIN, or the engine that pip installed with this package, or one on PATH or in this Python's folder."""
    if named := os.environ.get("MOIETY_BIN"):
        if engine := shutil.which(named):
            return engine
        raise Error(f"$MOIETY_BIN is {named!r}, which is not a program", grpc.StatusCode.NOT_FOUND)
    folders = [*_installed_by_pip(), *os.get_exec_path(), sysconfig.get_path("scripts")]
    if engine := shutil.which("moiety", path=os.pathsep.join(folders)):
        return engine
    raise Error(
        "this package is only the client, and `moiety` is not on PATH; install the package that has the engine (see "
        "docs/installing.md), or build it with `make` and point $MOIETY_BIN at it",
        grpc.StatusCode.NOT_FOUND,
    )


def find_mpirun(engine: str) -> str:
    """An installed engine has that of its own MPI beside it. Any other takes the one on PATH."""
    if mpirun := shutil.which(str(Path(engine).resolve().with_name("moiety-mpirun"))) or shutil.which("mpirun"):
        return mpirun
    raise Error("several ranks need Open MPI's `mpirun` on PATH", grpc.StatusCode.NOT_FOUND)


def _installed_by_pip() -> list[str]:
    """The folder of the package's `moiety` command, if it has one. After `pip install --user` it may not be on PATH."""
    files = [file for package in importlib.metadata.distributions(name="moiety") for file in package.files or []]
    # The program in `moiety_engine` needs the paths that the command sets for it.
    commands = [file for file in files if file.parts[-2:] == ("bin", "moiety") and "moiety_engine" not in file.parts]
    return [os.path.normpath(Path(file.locate()).parent) for file in commands]
