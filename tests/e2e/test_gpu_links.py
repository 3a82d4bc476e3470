"""What an engine does when NCCL or the links between its GPUs fail."""

import json
import re

import pytest

from rig.cache import ROOT
from rig.engine import TIMEOUT, generate, random_requests, serve
from rig.faults import plant
from rig.models import tiny_model
from rig.oracle import assert_matches

pytestmark = pytest.mark.gpu

REQUESTS = random_requests(4)


def test_a_prefill_behind_a_stuck_collective_ends_the_job(monkeypatch):
    """It has so many kernels that launching them blocks."""
    plant("sum-is-stuck", monkeypatch)
    sizes = dict(num_hidden_layers=200, hidden_size=128, vocab_size=64, num_experts=8, moe_intermediate_size=128)
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(sizes), "--max-model-len", 64, "--enforce-eager"]
    flags += ["--max-num-batched-tokens", 64, "--disable-custom-all-reduce", "--rank-timeout", 5]
    request = dict(id="0", prompt_token_ids=[1] * 37, max_tokens=2)
    run = generate(ROOT / "bench" / "configs" / "qwen3-30b-a3b", [request], "tp2", *flags, device="cuda", check=False)
    assert run.returncode != 0 and "KV cache" in run.output and "did not finish a step in 10 s" in run.output


def test_a_rank_that_nccl_cannot_connect_ends_the_job(monkeypatch):
    plant("connect-is-stuck", monkeypatch)
    run = generate(tiny_model("llama"), REQUESTS, "tp2", "--rank-timeout", 3, device="cuda", check=False)
    assert run.returncode != 0 and "NCCL did not connect rank" in run.output and "NCCL_SOCKET_IFNAME=" in run.output


def test_a_network_error_ends_the_job_and_is_named(monkeypatch, tmp_path):
    plant("network-fails", monkeypatch)
    monkeypatch.setenv("MOIETY_FAULT_TRIGGER", str(tmp_path / "now"))
    with serve(tiny_model("llama"), "tp2", "--enforce-eager", device="cuda") as client:
        (tmp_path / "now").touch()
        assert client.process.wait(TIMEOUT) != 0
    assert "rank 1: NCCL: remote process exited or there was a network error" in client.output


# NCCL logs a setting when it first reads it. Over sockets it reads this one only if buffers are not registered anyway.
LOGS_GRAPH_REGISTER = dict(DEBUG="INFO", DEBUG_SUBSYS="ENV", LOCAL_REGISTER="0")


def test_peer_links_that_lose_writes_give_a_warning_and_right_tokens(monkeypatch):
    plant("peer-writes-vanish", monkeypatch)
    for name, value in LOGS_GRAPH_REGISTER.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    run = generate(tiny_model("qwen3_moe"), REQUESTS, "ep2-alltoall", "--max-num-seqs", 4, device="cuda")
    assert run.output.count("a trial write from another GPU gave wrong data") == 2  # For sums, and for tokens.
    assert_matches(tiny_model("qwen3_moe"), REQUESTS, run.results, device="cuda")
    assert set(re.findall(r"NCCL_GRAPH_REGISTER set by environment to (\d)", run.output)) == {"0"}


def test_the_users_own_nccl_settings_win(monkeypatch):
    for name, value in dict(LOGS_GRAPH_REGISTER, GRAPH_REGISTER="1", P2P_DISABLE="1").items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    run = generate(tiny_model("llama"), REQUESTS, "tp2", "--max-num-seqs", 4, device="cuda")
    assert set(re.findall(r"NCCL_GRAPH_REGISTER set by environment to (\d)", run.output)) == {"1"}
    assert "NCCL is used in place of peer memory: NCCL_P2P_DISABLE is 1" in run.output
