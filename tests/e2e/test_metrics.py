"""`--metrics-port`, read by Prometheus's own parser."""

import base64
import contextlib
import http.client
import os
import re
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import moiety
from moiety.bundled import FRENCH_ADAPTER, MODEL
from moiety.v1 import balance_pb2, balance_pb2_grpc
from rig.engine import run_engine, serve

ODD_NAME = 'a"} 1 \\n {b="é'
PROMPT = list(range(5, 45))


def get(client, key=None, path="/metrics"):
    deadline = time.monotonic() + 10
    while not (logged := re.search(r"metrics on http://(127\.0\.0\.1:\d+)/metrics", client.output)):
        assert time.monotonic() < deadline, client.output
        time.sleep(0.01)
    headers = {"Authorization": "Basic " + base64.b64encode(f"anyone:{key}".encode()).decode()} if key else {}
    with contextlib.closing(http.client.HTTPConnection(logged[1], timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(client, key=None):
    """{name: value}, or {(name, label value, ...): value}, without the prefix."""
    status, text = get(client, key)
    assert status == 200
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    names = [sample.name.removeprefix("moiety_") for sample in samples]
    return {(name, *s.labels.values()) if s.labels else name: s.value for name, s in zip(names, samples, strict=True)}


def test_metrics_follow_requests_pushes_and_moves():
    flags = ["--metrics-port", 0, "--enable-eplb", "--num-redundant-experts", 2]
    with serve(MODEL, "ep2-allgather", *flags, api_key="api", admin_key="admin") as client:
        assert [get(client, key)[0] for key in (None, "wrong", "api", "admin")] == [401, 401, 200, 200]
        assert get(client, "api", "/")[0] == 404
        client.push_adapter(ODD_NAME, FRENCH_ADAPTER, version=7)
        client.push_weights(MODEL, version=3)
        with pytest.raises(moiety.Error):
            client.push_adapter(ODD_NAME, FRENCH_ADAPTER, if_version=1)
        with pytest.raises(moiety.Error):
            client.generate([PROMPT], adapter="unknown")
        client.generate([PROMPT], n=2, max_tokens=5, ignore_eos=True)
        list(client.stream([PROMPT], max_tokens=4, ignore_eos=True))
        moved = client.rebalance()
        client.pause()
        found = scrape(client, "api")
        stub = balance_pb2_grpc.BalanceStub(client.connection.channel)
        loads = client.connection.call(stub.ExpertLoads, balance_pb2.ExpertLoadsRequest())

    expected = {
        "prompt_tokens_total": 120,
        "prompt_tokens_cached_total": 64,
        "generation_tokens_total": 14,
        "e2e_request_latency_seconds_count": 2,
        "time_to_first_token_seconds_count": 1,
        "request_failures_total": 1,
        "num_requests_running": 0,
        "kv_cache_usage_ratio": 0,
        "paused": 1,
        "base_version": 3,
        ("adapter_version", ODD_NAME): 7,
        "experts_moved_total": moved,
        ("push_staging_seconds_count", "adapter"): 1,
        ("push_switch_seconds_count", "base"): 1,
        ("push_failures_total", "adapter"): 1,
        ("push_failures_total", "base"): 0,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert 0 < found["time_to_first_token_seconds_sum"] < found["e2e_request_latency_seconds_sum"]
    layers = [value for name, value in found.items() if name[0] == "expert_imbalance"]
    assert sum(layers) / len(layers) == pytest.approx(loads.imbalance)


def test_a_name_that_is_not_utf8_spoils_no_scrape():
    with serve(MODEL, 1, "--metrics-port", 0, adapters={os.fsdecode(b"caf\xe9"): FRENCH_ADAPTER}) as client:
        assert scrape(client)["adapter_version", "caf\N{REPLACEMENT CHARACTER}"] == 0


def test_a_bad_address_is_refused_before_the_model_loads(certificate):
    cert, key = certificate
    tls = ["--ssl-certfile", cert, "--ssl-keyfile", key]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags, message in [
            (["--metrics-port", port], "choose another --metrics-port"),
            (["--metrics-port", 0, "--metrics-host", "0.0.0.0"], "--api-key-file, or --insecure"),
            (["--metrics-port", 0, "--metrics-host", "0.0.0.0", *tls], "never use TLS"),
            (["--metrics-host", "127.0.0.1"], "requires --metrics-port"),
        ]:
            status, output = run_engine("serve", "--model", "nowhere", "--port", 0, *flags)
            assert status != 0 and message in output
