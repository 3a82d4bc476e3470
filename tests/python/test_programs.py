"""Which engine and which mpirun a launch takes."""

import sysconfig

import pytest

import moiety
from moiety.launcher import engine_command


def program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o755)
    return str(path)


@pytest.fixture(autouse=True)
def nothing_installed(tmp_path, monkeypatch):
    monkeypatch.delenv("MOIETY_BIN")
    monkeypatch.setenv("PATH", str(tmp_path / "on path"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "python"))
    monkeypatch.setattr("sys.path", [str(tmp_path / "user" / "lib" / "python3" / "site-packages")])


def test_each_place_for_the_engine_overrides_the_one_before(tmp_path, monkeypatch):
    with pytest.raises(moiety.Error, match="only the client.*docs/installing.md"):
        engine_command([])

    for folder in ("python", "on path"):
        engine = program(tmp_path / folder / "moiety")
        assert engine_command([]) == [engine]

    record = tmp_path / "user" / "lib" / "python3" / "site-packages" / "moiety-0.1.0+cpu.dist-info" / "RECORD"
    record.parent.mkdir(parents=True)
    record.write_text("moiety_engine/bin/moiety,,\n../../../bin/moiety,,\n")
    program(record.parent.with_name("moiety_engine") / "bin" / "moiety")
    engine = program(tmp_path / "user" / "bin" / "moiety")
    assert engine_command([]) == [engine]

    monkeypatch.setenv("MOIETY_BIN", engine := program(tmp_path / "named"))
    assert engine_command([]) == [engine]


def test_an_engines_own_mpirun_goes_before_the_one_on_path(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(program(tmp_path / "prefix" / "moiety"))
    monkeypatch.setenv("MOIETY_BIN", str(tmp_path / "link"))
    with pytest.raises(moiety.Error, match="`mpirun` on PATH"):
        engine_command([], ranks=2)

    for path in ("on path/mpirun", "prefix/moiety-mpirun"):
        mpirun = program(tmp_path / path)
        assert engine_command([], ranks=2)[0] == mpirun
