"""`moiety_faulty`, a build of the engine in which tests/faults/faults.cc can plant a fault."""

import os
from pathlib import Path

import pytest


def plant(fault, monkeypatch):
    """Gives the fault to the engines that this test starts."""
    program = Path(os.environ["MOIETY_BIN"]).with_name("moiety_faulty")
    if not program.exists():
        pytest.skip("needs moiety_faulty, which is built with the tests")
    monkeypatch.setenv("MOIETY_BIN", str(program))
    monkeypatch.setenv("MOIETY_FAULT", fault)
