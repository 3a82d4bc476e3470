"""The engine stays reachable when clients, or anything else, use up its file descriptors."""

import contextlib
import http.client
import re
import resource
import socket
import time

import psutil
import pytest

import moiety
from moiety.bundled import FRENCH_ADAPTER, MODEL
from rig.engine import serve

FILES = resource.RLIMIT_NOFILE


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def engine():
    with serve(MODEL, 1, "--metrics-port", 0) as engine:
        wait_until(lambda: "serving on" in engine.output)
        engine.metrics_address = re.search(r"metrics on http://(\S+)/metrics", engine.output)[1]
        yield engine


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=30)


def scrapes(engine):
    with (
        contextlib.suppress(ConnectionError),
        contextlib.closing(http.client.HTTPConnection(engine.metrics_address, timeout=30)) as connection,
    ):
        connection.request("GET", "/metrics")
        return b"moiety_steps_total" in connection.getresponse().read()
    return False


def takes_a_new_client(engine):
    with contextlib.suppress(moiety.Error), moiety.Client(engine.address) as client:
        return client.push_adapter("policy", FRENCH_ADAPTER) > 0
    return False


def test_the_soft_limit_is_raised_at_start():
    soft, hard = resource.getrlimit(FILES)
    resource.setrlimit(FILES, (min(hard, 512), hard))
    try:
        with serve(MODEL) as engine:
            assert resource.prlimit(engine.process.pid, FILES) == (min(hard, 65536), hard)
    finally:
        resource.setrlimit(FILES, (soft, hard))


def test_too_many_clients_are_turned_away_and_leave_room_for_metrics(engine):
    resource.prlimit(engine.process.pid, FILES, (200, 200))
    for _ in range(2):
        with contextlib.ExitStack() as crowd:
            for _ in range(300):
                last = crowd.enter_context(connect(engine.address))
            assert last.recv(1) == b""
            assert 140 <= psutil.Process(engine.process.pid).num_fds() < 160
            assert scrapes(engine)
            assert engine.generate([[5]], max_tokens=2)
        wait_until(lambda: takes_a_new_client(engine))
    wait_until(lambda: "takes no new connections" in engine.output)
    assert engine.output.count("takes no new connections") == 1


def test_both_ports_recover_after_the_descriptors_have_run_out(engine):
    limits = resource.prlimit(engine.process.pid, FILES)
    resource.prlimit(engine.process.pid, FILES, (8, limits[1]))
    with connect(engine.address), connect(engine.metrics_address):
        wait_until(lambda: engine.output.count("Too many open files") == 2)
        resource.prlimit(engine.process.pid, FILES, limits)
    assert takes_a_new_client(engine) and scrapes(engine)


def test_a_crowd_at_the_metrics_port_takes_few_descriptors(engine):
    process = psutil.Process(engine.process.pid)
    before = process.num_fds()
    with contextlib.ExitStack() as crowd:
        for _ in range(300):
            last = crowd.enter_context(connect(engine.metrics_address))
        assert last.recv(1) == b""
        wait_until(lambda: process.num_fds() <= before + 64)
        assert takes_a_new_client(engine)
    wait_until(lambda: scrapes(engine))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.7", "::1"])
def test_every_form_of_loopback_serves_its_owner(host):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6")
    with serve(MODEL, 1, "--host", host) as engine:
        assert takes_a_new_client(engine)
