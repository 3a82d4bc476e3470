"""A ready file belongs to one engine."""

import contextlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import moiety
from moiety.bundled import MODEL
from moiety.launcher import engine_command, engine_environment
from rig.engine import run_engine, serve

FLAGS = ["--device", "cpu", "--threads", "1", "--num-gpu-blocks-override", "64"]


@contextlib.contextmanager
def started(ready, *flags):
    arguments = ["serve", "--model", MODEL, *FLAGS, "--port", 0, "--ready-file", ready, *flags]
    with subprocess.Popen(engine_command(list(map(str, arguments))), env=engine_environment()) as process:
        try:
            yield process
        finally:
            process.terminate()


def instance_behind(ready, timeout=60, **options):
    with moiety.Client.from_ready_file(ready, timeout, **options) as client:
        return client.status().instance_id


@pytest.fixture
def stale(tmp_path):
    """The ready file of an engine that was killed."""
    ready = tmp_path / "ready"
    with started(ready) as process:
        instance_behind(ready)
        process.kill()
    return ready


def port_in(ready):
    return re.fullmatch(r"127\.0\.0\.1:(\d+)\n", ready.read_text())[1]


@pytest.mark.parametrize("keys", [{}, dict(api_key="other-api", admin_key="other-admin")])
def test_a_stale_file_does_not_lead_to_the_engine_that_took_its_port(stale, keys):
    with serve(MODEL, 1, "--port", port_in(stale), **keys) as other, ThreadPoolExecutor() as pool:
        with pytest.raises(moiety.Error, match="stale, and another engine now answers"):
            instance_behind(stale, timeout=0.2)
        waiting = pool.submit(instance_behind, stale, admin_key="mine")
        with started(stale):
            assert waiting.result() == instance_behind(stale) != other.status().instance_id


def test_a_key_is_not_sent_to_the_program_that_took_the_port(stale):
    seen = []

    class Recorder(grpc.GenericRpcHandler):
        def service(self, details):
            seen.extend(key for key, _ in details.invocation_metadata)

    server = grpc.server(ThreadPoolExecutor(1), [Recorder()])
    server.add_insecure_port(f"127.0.0.1:{port_in(stale)}")
    server.start()
    try:
        with pytest.raises(moiety.Error, match="no engine"):
            instance_behind(stale, timeout=0.2, admin_key="mine")
    finally:
        server.stop(0)
    assert "moiety-instance" in seen and "authorization" not in seen


def test_no_other_start_touches_a_live_engines_file(tmp_path):
    ready = tmp_path / "ready"
    with started(ready):
        instance, port = instance_behind(ready), port_in(ready)
        for flags in (["--model", MODEL, "--port", 0], ["--model", MODEL, "--port", port], ["--model", "nowhere"]):
            status, output = run_engine("serve", *FLAGS, "--port", 0, "--ready-file", ready, *flags)
            assert status == 1 and "belongs to an engine that is running" in output
            assert (instance_behind(ready, timeout=1), port_in(ready)) == (instance, port)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_start_removes_a_stale_file(stale):
    status, _ = run_engine("serve", "--model", "nowhere", "--port", 0, "--ready-file", stale)
    assert status == 1 and list(stale.parent.iterdir()) == []


def test_an_engine_that_stops_leaves_its_successors_file(tmp_path):
    ready = tmp_path / "ready"
    with started(ready) as first:
        instance_behind(ready)
        for file in list(tmp_path.iterdir()):
            file.unlink()
        with started(ready):
            second = instance_behind(ready)
            first.terminate()
            assert first.wait(60) == 0 and instance_behind(ready, timeout=1) == second


def test_a_link_serves_but_a_bare_copy_does_not(tmp_path):
    ready, link, copy, key = (tmp_path / name for name in ("ready", "link", "copy", "key"))
    key.write_text("secret")
    link.symlink_to(ready)
    with started(ready, "--api-key-file", key):
        assert instance_behind(link, api_key="secret") == (tmp_path / "ready.instance").read_text().strip()
        with pytest.raises(moiety.Error, match="wrong key"):
            instance_behind(ready, api_key="wrong")
        copy.write_text(ready.read_text())
        with pytest.raises(moiety.Error, match=r"copy\.instance.* is missing"):
            instance_behind(copy, timeout=0)


@pytest.mark.parametrize("name", ["ready", "ready.instance"])
def test_a_users_own_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("to do: buy milk\n")
    status, output = run_engine("serve", "--model", "nowhere", "--port", 0, "--ready-file", tmp_path / "ready")
    assert status == 1 and "exists and is not" in output
    assert [file.read_text() for file in tmp_path.iterdir()] == ["to do: buy milk\n"]
